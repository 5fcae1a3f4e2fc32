"""Runs transformers' own `generate`, with a session in the place of the model's `forward`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import Cache, StoppingCriteriaList

from lorapass.generation.capturing.model_copy import shallow_copy
from lorapass.generation.native.untraced_linears import quick_linears
from lorapass.generation.session import Session
from lorapass.generation.steps import Steps
from lorapass.generation.unsupported import tell_uncompiled
from lorapass.runtime.torch_internals import has_global_forward_hooks


def generate(
    steps: Steps,
    method: Callable[..., Any],
    has_own_forward: Callable[[nn.Module], bool],
    args: Any,
    kwargs: Any,
) -> Any:
    """`method(*args, **kwargs)`, for the `generate` of the model of `steps`.

    `has_own_forward` says whether a module runs the `forward` of its class.
    """
    model: Any = steps.model
    if not hasattr(model, "_get_stopping_criteria"):  # It is none of transformers' models.
        return method(*args, **kwargs)
    modules = list(model.modules())
    with quick_linears(steps.native_kernel(model.device)):
        if reason := _why_not(model, modules, method, has_own_forward):
            tell_uncompiled(reason)
            return method(*args, **kwargs)
        steps.forget_if_changed(modules)
        return _generate_in_session(steps, method, args, kwargs)


def _generate_in_session(steps: Steps, method: Any, args: Any, kwargs: Any) -> Any:
    model: Any = steps.model
    session, twin = Session(steps, model.forward, model.device), shallow_copy(model)
    has_users_cache = any(isinstance(each, Cache) for each in kwargs.values())
    # A user's own loop holds the cache too.
    watch = _Watch(session, model, has_users_cache or bool(kwargs.get("custom_generate")))

    @functools.wraps(model.forward, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        return session.forward(*args, **kwargs)

    vars(twin).update(forward=forward, _get_stopping_criteria=watch.stopping_criteria)
    vars(twin).pop("_compiled_call_impl", None)
    try:
        return method.__func__(twin, *args, **kwargs)
    finally:
        session.close(watch.is_cache_seen)


def _why_not(
    model: Any,
    modules: list[nn.Module],
    method: Callable[..., Any],
    has_own_forward: Callable[[nn.Module], bool],
) -> str | None:
    owner: Any = getattr(method, "__self__", None)
    if owner is not model:
        return "the model's generate has been replaced"
    if model.config.is_encoder_decoder:
        return "the model has an encoder"
    if has_global_forward_hooks():
        return "a global forward hook must see each token"
    for module in modules:
        if "forward" in vars(module) and not has_own_forward(module):
            return f"the forward of a {type(module).__name__} has been replaced"
        if (module._forward_hooks or module._forward_pre_hooks) and _has_users_hook(module):
            return f"a hook on a {type(module).__name__} must see each token"
    return None


def _has_users_hook(module: nn.Module) -> bool:
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return any(not str(getattr(e, "__module__", "")).startswith("transformers.") for e in hooks)


class _Watch:
    """Learns from the loop's settings and stopping criteria what the session may leave out."""

    def __init__(self, session: Session, model: Any, has_users_cache: bool) -> None:
        self.is_cache_seen = True
        self._session, self._model, self._has_users_cache = session, model, has_users_cache

    def stopping_criteria(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        config = generation_config
        criteria = self._model._get_stopping_criteria(config, *args, **kwargs)
        self._session.most_tokens = config.max_length
        self._session.new_tokens = config.max_new_tokens or self._session.new_tokens
        self.is_cache_seen = self._has_users_cache or bool(config.return_dict_in_generate)
        # Only then does the loop replace whatever a finished row would say by padding.
        pads = any(hasattr(each, "eos_token_id") for each in criteria)
        is_plain = config.get_generation_mode() in ("greedy_search", "sample")
        if self.is_cache_seen or not (pads and is_plain):
            return criteria
        return _WatchedCriteria(criteria, self._session)


class _WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: Any, session: Session) -> None:
        super().__init__(criteria)
        self._session = session

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        is_done, session = super().__call__(*args, **kwargs), self._session
        if len(is_done) > 1:
            earlier = session.is_finished
            session.is_finished = is_done if earlier is None else earlier | is_done
        return is_done
