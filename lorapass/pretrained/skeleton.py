"""Build a transformers model with no weights: meta parameters and real buffers.

That takes private methods of `PreTrainedModel`, which only this module calls.
"""

import copy
import re
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from lorapass.errors import ModelError
from lorapass.pretrained.limits import check_skeleton, limited_modules
from lorapass.utils.text import one_line

# For each of PEFT's language tasks, the name of each model type's class.
LANGUAGE_MODEL_CLASSES = {
    "CAUSAL_LM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}


def build_skeleton(config: Any, model_class: Any = None) -> Any:
    """The model that `from_pretrained` would give, in eval mode, before it reads any weight.

    Without a `model_class`, it is the causal LM if there is one, and else the declared class.
    """
    build = _builder(config) if model_class is None else model_class._from_config
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"), limited_modules():
            model = build(
                copy.deepcopy(config),
                dtype=config.dtype or torch.float32,
                # Any other name in a config could select a kernel that is fetched from the hub.
                attn_implementation="eager" if config._attn_implementation == "eager" else None,
                experts_implementation=None,
            )
        check_skeleton(model)
        _drop_stray_values(model)
        set_parameter_dtypes(model, model.config.dtype)
        _fill_buffers(model)
    except ModelError as error:
        raise ModelError(f"model {config.name_or_path!r} is too large: {error}") from None
    except Exception as error:  # A bad size or name fails wherever the model's code first uses it.
        raise ModelError(
            f"model {config.name_or_path!r} cannot be built from its config: "
            f"{_cause(config, error)}"
        ) from error
    model.name_or_path = model.config.name_or_path = config.name_or_path
    return model.eval()


def _cause(config: Any, error: Exception) -> str:
    """Why a model failed to build. A name that it looks up fails with a bare KeyError."""
    missing = error.args[0] if isinstance(error, KeyError) and error.args else None
    for key, value in vars(config).items():
        if isinstance(value, str) and value == missing:
            return f"{key} is {value!r}, which transformers does not know"
    return f"{type(error).__name__}: {one_line(error)}"


def set_parameter_dtypes(model: Any, dtype: torch.dtype) -> None:
    """Make `dtype` the skeleton's dtype, but for the modules that transformers keeps in fp32."""
    built_in = model.config.dtype
    exceptions = model._get_dtype_plan(dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        wanted = dtype if tensor.dtype == built_in else tensor.dtype
        for pattern, kept in exceptions.items():
            if re.search(pattern.replace("*", ".*"), name):
                wanted = kept
        if tensor.is_floating_point():
            tensor.data = tensor.data.to(wanted)
    model.config.dtype = dtype


def _builder(config: Any) -> Any:
    declared = declared_class(config)
    if _is_causal_lm(config, declared):
        return transformers.AutoModelForCausalLM.from_config
    if declared is None:
        raise ModelError(
            f"model {config.name_or_path!r} is no causal language model, and its config's "
            f"architectures={config.architectures!r} names no class of transformers"
        )
    return declared._from_config


def declared_class(config: Any) -> Any:
    return next(filter(None, map(class_named, config.architectures or ())), None)


def class_named(name: object) -> Any:
    """A model class of transformers, or None."""
    found = getattr(transformers, str(name), None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if is_model else None


def _is_causal_lm(config: Any, declared: Any) -> bool:
    # BERT and Whisper have causal heads too, but their checkpoints are not meant for them.
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        return False
    if declared is None or declared.can_generate():
        return True
    is_backbone = declared is transformers.MODEL_MAPPING.get(type(config), None)
    return is_backbone and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING


def _drop_stray_values(model: nn.Module) -> None:
    """Move to meta the parameters whose constructors, such as `torch.normal`, ignored it."""
    for parameter in model.parameters():
        if not parameter.is_meta:
            placeholder = nn.Parameter(parameter.data.to("meta"), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, placeholder)


def _fill_buffers(model: Any) -> None:
    """Compute the buffers with the model's initialiser, which passes over marked parameters."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    real: dict[torch.Tensor, torch.Tensor] = {}
    module: nn.Module
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if buffer.is_meta:
                setattr(
                    module, name, real.setdefault(buffer, torch.zeros_like(buffer, device="cpu"))
                )
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
