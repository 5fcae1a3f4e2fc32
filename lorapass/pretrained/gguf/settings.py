"""The config that a GGUF file's metadata describes.

transformers' own table reads the sizes, and drops without a word much that changes the result:
the size of a head, the scaling of positions, caps and multipliers. Here each setting of the file
either reaches the config or is refused.
"""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from gguf import Keys
from transformers.integrations.ggml import GGUF_CONFIG_MAPPING
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

from lorapass.errors import ModelError
from lorapass.pretrained.gguf.architectures import ARCHITECTURES, Architecture
from lorapass.pretrained.gguf.header import FLOAT_TYPES, Header
from lorapass.pretrained.gguf.rotary import rope_parameters
from lorapass.pretrained.gguf.weights import check_types
from lorapass.pretrained.limits import check_settings
from lorapass.utils.text import one_line

# Beside transformers' table: the names that configs have for a key. The first that one has holds.
_NAMES = {
    "attention.layer_norm_epsilon": ("layer_norm_eps", "norm_epsilon"),
    "attention.sliding_window": ("sliding_window",),
    "attention.scale": ("attention_multiplier",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling",),
    "expert_count": ("num_local_experts", "num_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_feed_forward_length": ("moe_intermediate_size", "intermediate_size"),
    "expert_shared_feed_forward_length": ("shared_expert_intermediate_size",),
}
# The values with which a key that the config has no name for changes nothing. Otherwise 0.
_NEUTRAL = {
    "attention.causal": (True,),
    "rope.scaling.finetuned": (True,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
}
_BIASES = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_down.bias"}
_ENDS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)

# A config's settings, and those of the file that they do not express.
_Read = tuple[dict[str, Any], dict[str, Any]]


class _Unread(dict[str, Any]):
    """A file's settings, which tell those that nobody has looked up."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        super().__init__(values)
        self._prefix = prefix
        self.left = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise ValueError(f"it lacks {key}")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.left.pop(key.removeprefix(self._prefix), None)
        return super().get(key, default)


def gguf_config(header: Header, name: str) -> Any:
    """The transformers config under which the file's weights compute what llama.cpp does."""
    architecture, where = _architecture(header, name), f"the metadata of model {name!r}"
    check_types(header, name)
    read = _by_transformers if architecture.name in GGUF_CONFIG_ARCHS else _by_names
    try:
        settings, left = read(header, architecture, where)
        settings |= {**architecture.implied, **_token_ids(header), "dtype": _dtype(header)}
        check_settings(settings, transformers.CONFIG_MAPPING[settings["model_type"]], where)
        config = transformers.AutoConfig.for_model(**settings)
    except ModelError:
        raise
    except Exception as error:  # Each config class validates with errors of its own.
        raise ModelError(f"{where} is invalid: {one_line(error)}") from error
    for key, value in left.items():
        if key != "pooling_type" and value not in _NEUTRAL.get(key, (0,)):
            raise ModelError(
                f"model {name!r} sets {architecture.name}.{key:.100} to {value!r:.50}, and "
                "lorapass knows no way to compute that: name the model's safetensors checkpoint"
            )
    config.name_or_path = name
    return config


def generation_settings(header: Header) -> dict[str, Any]:
    """The tokens that begin, pad and end a text. llama.cpp stops at any of the ends."""
    ends = [header.metadata[key] for key in _ENDS if key in header.metadata]
    return _token_ids(header) | {"eos_token_id": list(dict.fromkeys(ends)) or None}


def _architecture(header: Header, name: str) -> Architecture:
    if (kind := header.metadata.get(Keys.General.TYPE, "model")) != "model":
        raise ModelError(f"{name!r} is a GGUF file of type {kind!r:.50}: name the language model")
    stated = header.metadata.get(Keys.General.ARCHITECTURE)
    if not isinstance(stated, str) or stated not in ARCHITECTURES:
        raise ModelError(
            f"model {name!r} has the GGUF architecture {stated!r:.50}, and lorapass reads only "
            f"{', '.join(sorted(ARCHITECTURES))}: name the model's safetensors checkpoint"
        )
    return ARCHITECTURES[stated]


def _by_transformers(header: Header, architecture: Architecture, where: str) -> _Read:
    """For an architecture that transformers reads with a function of its own."""
    prefix, count = f"{architecture.name}.", len(header.metadata.get(Keys.Tokenizer.LIST, ()))
    metadata = _Unread(header.metadata | {Keys.Tokenizer.LIST: count}, prefix)
    layers = {"num_hidden_layers": metadata[f"{prefix}block_count"]}
    check_settings(layers, transformers.PretrainedConfig, where)
    settings = get_gguf_config(metadata, tuple(header.tensors))
    head_dim = settings.get("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    repeated = {"vocab_size": count, **dict.fromkeys(widths, head_dim)}
    return settings, {k: v for k, v in metadata.left.items() if v != repeated.get(k)}


def _by_names(header: Header, architecture: Architecture, where: str) -> _Read:
    """Each setting under the name that the config has for it."""
    prefix = f"{architecture.name}."
    left = {k.removeprefix(prefix): v for k, v in header.metadata.items() if k.startswith(prefix)}
    has_experts = architecture.name == "llama" and left.get("expert_count")
    model_type = "mixtral" if has_experts else architecture.model_types[0]
    defaults = transformers.CONFIG_MAPPING[model_type](bos_token_id=None, eos_token_id=None)
    left.setdefault("attention.head_count_kv", left.get("attention.head_count"))
    left.setdefault("vocab_size", len(header.metadata.get(Keys.Tokenizer.LIST, ())))
    settings: dict[str, Any] = {
        k: name in header.tensors for k, name in _BIASES.items() if hasattr(defaults, k)
    }
    settings |= _renamed(left, defaults, prefix)
    check_settings(settings, type(defaults), where)
    width = settings["hidden_size"] // settings["num_attention_heads"]
    settings["head_dim"] = head_dim = left.pop("attention.key_length", width)
    if left.get("attention.value_length") == head_dim:
        del left["attention.value_length"]
    if hasattr(defaults, "query_pre_attn_scalar"):
        is_wide = settings["num_hidden_layers"] == architecture.wide_depth
        settings["query_pre_attn_scalar"] = width if is_wide else head_dim
    has_windows = "sliding_attention" in getattr(defaults, "layer_types", ())
    if has_windows and (period := left.pop("attention.sliding_window_pattern", None)):
        kinds = (
            "sliding" if (n + 1) % period else "full" for n in range(settings["num_hidden_layers"])
        )
        settings["layer_types"] = [f"{kind}_attention" for kind in kinds]
    settings |= rope_parameters(left, header, defaults, head_dim)
    is_tied = "output.weight" not in header.tensors
    return settings | {"model_type": model_type, "tie_word_embeddings": is_tied}, left


def _renamed(left: dict[str, Any], defaults: Any, prefix: str) -> dict[str, Any]:
    """Take the settings that the config has a name for. Its defaults are another model's values."""
    sizes = {k: (name,) for k, name in GGUF_CONFIG_MAPPING["llama"].items() if "rope" not in k}
    settings = {}
    for key, names in (sizes | _NAMES).items():
        if name := next((name for name in names if hasattr(defaults, name)), None):
            if value := left.pop(key, None):
                settings[name] = value
            elif getattr(defaults, name) and name not in settings:
                raise ValueError(f"it lacks {prefix}{key}")
    return settings


def _token_ids(header: Header) -> dict[str, Any]:
    keys = {
        "bos": Keys.Tokenizer.BOS_ID,
        "eos": Keys.Tokenizer.EOS_ID,
        "pad": Keys.Tokenizer.PAD_ID,
    }
    count = len(header.metadata.get(Keys.Tokenizer.LIST, ()))
    for key in (key for key in (*keys.values(), *_ENDS) if key in header.metadata):
        if type(value := header.metadata[key]) is not int or not 0 <= value < count:
            raise ValueError(f"{key} is {value!r:.50}, and there are {count:,} tokens")
    return {f"{name}_token_id": header.metadata.get(key) for name, key in keys.items()}


def _dtype(header: Header) -> torch.dtype:
    """That of the file's matrices. Quantized ones decode exactly only to fp32."""
    types = {info.type for info in header.tensors.values()}
    halves = {FLOAT_TYPES.get(each) for each in types} - {torch.float32}
    return (halves.pop() if len(halves) == 1 else None) or torch.float32
