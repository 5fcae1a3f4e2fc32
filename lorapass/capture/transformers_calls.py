"""The conventions of transformers that a compiled call has to respect."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch

_CLASSIFIER = re.compile("For(Sequence|Image|Video|Audio)Classification$")


def continues_a_cache(kwargs: Mapping[str, Any]) -> bool:
    """Decoding changes the cache at each token, and would be traced again and again."""
    return any(hasattr(value, "get_seq_length") for value in kwargs.values())


def training_defaults(model: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """No cache for a call that trains: it would hold memory, and join packed examples."""
    trains = kwargs.get("labels") is not None or (model.training and torch.is_grad_enabled())
    if trains and kwargs.get("use_cache") is None and _takes_use_cache(model.__class__):
        return {"use_cache": False}
    return {}


@functools.cache
def _takes_use_cache(kind: Any) -> bool:
    """By name, or among the keyword arguments that it hands on to its backbone."""
    if not hasattr(kind, "config_class"):
        return False
    parameters = inspect.signature(kind.forward).parameters
    hands_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    has_cache = "past_key_values" in parameters or "cache" in parameters
    return "use_cache" in parameters or (hands_on and has_cache)


def settle_problem_type(model: Any, kwargs: Mapping[str, Any]) -> None:
    """Note a classifier's kind of loss, as its first call with labels would.

    The trace of that call would serve no other.
    """
    config, labels = getattr(model, "config", None), kwargs.get("labels")
    if getattr(config, "problem_type", "") is not None or not isinstance(labels, torch.Tensor):
        return
    if any(_CLASSIFIER.search(kind.__name__) for kind in type(model).__mro__):
        is_index = labels.dtype in (torch.int64, torch.int32) and model.config.num_labels > 1
        kind = "single_label_classification" if is_index else "multi_label_classification"
        model.config.problem_type = "regression" if model.config.num_labels == 1 else kind


def drop_hub_kernels(model: Any) -> None:
    """Go back to the model's own code. The hub's kernels hide its linears, and need their GPU."""
    for module in model.modules():
        if hasattr(module, "set_use_kernels") and module.use_kernels:
            module.set_use_kernels(False)


def adopt_checkpointing(model: Any) -> None:
    """Make gradient checkpointing non-reentrant, which needs no gradient for the embeddings.

    The hook that asks for one would break the graph. Users may switch checkpointing on at any time.
    """
    modules = [m for m in model.modules() if m.__dict__.get("gradient_checkpointing")]
    if modules and getattr(model, "_require_grads_hooks", None):
        model.disable_input_require_grads()
        # Each time that it is switched on, transformers forgets the hooks of the time before.
        for hooks in (module._forward_hooks for module in model.modules()):
            for key in [key for key, hook in hooks.items() if _asks_for_input_grads(hook)]:
                del hooks[key]
    for module in modules:
        function = module.__dict__.get("_gradient_checkpointing_func")
        if isinstance(function, functools.partial) and function.keywords.get("use_reentrant", True):
            module._gradient_checkpointing_func = functools.partial(function, use_reentrant=False)


def _asks_for_input_grads(hook: Any) -> bool:
    return getattr(hook, "__qualname__", "").startswith(
        "PreTrainedModel.enable_input_require_grads"
    )


def prepare_router_outputs(model: Any, kwargs: Mapping[str, Any]) -> None:
    """Install the hooks that collect router logits. transformers would, under a lock, in the graph.

    Hooks that some submodel has already must not be added twice.
    """
    config, setting = getattr(model, "config", None), "output_router_logits"
    if kwargs.get(setting, getattr(config, setting, False)) and hasattr(model, "config_class"):
        _install_capturing_hooks(model)


def prepare_hidden_states(model: Any, kwargs: Mapping[str, Any]) -> None:
    """The same for hidden states, which a caller may ask for, or a model of its tower."""
    if kwargs.get("output_hidden_states") not in (None, False) and hasattr(model, "config_class"):
        _install_capturing_hooks(model)


def _install_capturing_hooks(model: Any) -> None:
    if not any(vars(each).get("_output_capturing_hooks_installed") for each in model.modules()):
        from transformers.utils.output_capturing import maybe_install_capturing_hooks

        maybe_install_capturing_hooks(model)


def backbone_paths(model: Any) -> list[str]:
    """The model without its head, which TRL's trainers call by itself."""
    backbone = getattr(model, "base_model", None)
    return [name for name, child in model.named_children() if child is backbone]
