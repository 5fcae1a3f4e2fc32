"""A model's config as llama.cpp's metadata. What llama.cpp would compute otherwise is refused."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from gguf import Keys
from torch import Tensor

from lorapass.errors import ModelError
from lorapass.notices import notice
from lorapass.pretrained.gguf.architectures import Architecture, architecture_of
from lorapass.pretrained.gguf.layout import placements

ELSEWHERE = "Serve the result of `lorapass merge --no-original` with transformers or vLLM"
_LLM, _ATTENTION, _ROPE, _SSM = Keys.LLM, Keys.Attention, Keys.Rope, Keys.SSM
# Each key, with its type and the names that configs have for it.
_SETTINGS: dict[str, tuple[type, tuple[str, ...]]] = {
    _LLM.BLOCK_COUNT: (int, ("num_hidden_layers",)),
    _LLM.CONTEXT_LENGTH: (int, ("max_position_embeddings",)),
    _LLM.EMBEDDING_LENGTH: (int, ("hidden_size",)),
    _LLM.FEED_FORWARD_LENGTH: (int, ("intermediate_size",)),
    _LLM.VOCAB_SIZE: (int, ("vocab_size",)),
    _ATTENTION.HEAD_COUNT: (int, ("num_attention_heads",)),
    _ATTENTION.HEAD_COUNT_KV: (int, ("num_key_value_heads",)),
    _ATTENTION.LAYERNORM_RMS_EPS: (float, ("rms_norm_eps", "norm_eps")),
    _ATTENTION.LAYERNORM_EPS: (float, ("layer_norm_eps", "norm_epsilon")),
    _ATTENTION.SCALE: (float, ("attention_multiplier",)),
    _LLM.ATTN_LOGIT_SOFTCAPPING: (float, ("attn_logit_softcapping",)),
    _LLM.FINAL_LOGIT_SOFTCAPPING: (float, ("final_logit_softcapping",)),
    _LLM.EMBEDDING_SCALE: (float, ("embedding_multiplier",)),
    _LLM.RESIDUAL_SCALE: (float, ("residual_multiplier",)),
    _LLM.LOGIT_SCALE: (float, ("logits_scaling",)),
    _LLM.EXPERT_COUNT: (int, ("num_local_experts", "num_experts")),
    _LLM.EXPERT_USED_COUNT: (int, ("num_experts_per_tok",)),
    _LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH: (int, ("shared_expert_intermediate_size",)),
    _SSM.CONV_KERNEL: (int, ("linear_conv_kernel_dim",)),
    _SSM.STATE_SIZE: (int, ("linear_key_head_dim",)),
    _SSM.GROUP_COUNT: (int, ("linear_num_key_heads",)),
    _SSM.TIME_STEP_RANK: (int, ("linear_num_value_heads",)),
    Keys.ShortConv.L_CACHE: (int, ("conv_L_cache",)),
}
_WIDTHS = {
    _LLM.FEED_FORWARD_LENGTH: "blk.0.ffn_down.weight",
    _LLM.EXPERT_FEED_FORWARD_LENGTH: "blk.0.ffn_down_exps.weight",
}
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_UNBIASED = {"attention_bias": (False,), "mlp_bias": (False,)}
# llama.cpp has no key for these settings, in any architecture.
_ALWAYS: dict[str, tuple[Any, ...]] = {
    "clip_qkv": (None,),
    "conv_bias": (False,),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([], None),
    "qk_layernorm": (False,),
    "swiglu_limit": (7.0,),
    "use_bidirectional_attention": (False, None),
}


class Habits(NamedTuple):
    """What llama.cpp's code for an architecture does, whatever a file says.

    Each `window_period`-th layer sees all tokens, and the others a window; with 0 all layers see
    all. With `always_caps`, it caps attention's scores and the logits.
    """

    activations: tuple[str, ...] = ("silu", "swish")
    fixed: Mapping[str, tuple[Any, ...]] = {}
    window_period: int = 0
    always_caps: bool = False
    needs_head: bool = False
    rope_types: tuple[str, ...] = ()


_HABITS = {
    "llama": Habits(rope_types=("llama3", "longrope")),
    "granite": Habits(rope_types=("llama3", "longrope")),
    "granitemoe": Habits(),
    "smollm3": Habits(fixed=_UNBIASED),
    "qwen2": Habits(),
    "qwen2moe": Habits(needs_head=True),
    "qwen3": Habits(fixed=_UNBIASED),
    "qwen3moe": Habits(fixed=_UNBIASED),
    "qwen35": Habits(fixed=_UNBIASED),
    "qwen35moe": Habits(fixed=_UNBIASED),
    "lfm2": Habits(),
    "gemma": Habits(_TANH_GELU, _UNBIASED),
    "gemma2": Habits(_TANH_GELU, _UNBIASED, window_period=2, always_caps=True),
    "gemma3": Habits(_TANH_GELU, {**_UNBIASED, "attn_logit_softcapping": (None,)}, window_period=6),
    "phi2": Habits(_TANH_GELU, needs_head=True),
    "phi3": Habits(rope_types=("longrope",)),
    "olmo2": Habits(fixed=_UNBIASED, needs_head=True),
    "olmoe": Habits(fixed=_UNBIASED, needs_head=True),
    "starcoder2": Habits(_TANH_GELU, {"use_bias": (True,)}),
    "gpt-oss": Habits(fixed={"attention_bias": (True,)}, window_period=2, needs_head=True),
}


class Settings(NamedTuple):
    """The `metadata`, and the `tensors` that scale the rotary frequencies."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    needs_head: bool


def settings_of(model: Any) -> Settings:
    """The settings of a transformers model, which need have no weights."""
    config = model.config.get_text_config()
    architecture = architecture_of(model.config)
    if (habits := _HABITS.get(architecture.name)) is None:
        raise _refusal(f"lorapass does not write the settings of {architecture.name}")
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    _check_fixed(config, architecture, habits, head)
    found: dict[str, Any] = {_ATTENTION.KEY_LENGTH: head, _ATTENTION.VALUE_LENGTH: head}
    for key, (kind, names) in _SETTINGS.items():
        values = (getattr(config, name, None) for name in names)
        if (value := next((each for each in values if each is not None), None)) is not None:
            found[key] = kind(value)
    # A config may state these widths before it adjusts them, or under one name for both.
    shapes = {each.name: each.shape for own in placements(model).values() for each in own}
    for key, name in _WIDTHS.items():
        found |= {key: shapes[name][-1]} if name in shapes else {}
    if habits.always_caps:
        for key in (_LLM.ATTN_LOGIT_SOFTCAPPING, _LLM.FINAL_LOGIT_SOFTCAPPING):
            if key not in found:
                raise _refusal(f"it always applies {key.rpartition('.')[2]}")
    rotary, tensors = _rotary(model, config, head, habits)
    found |= rotary | _window(config, habits) | _recurrent_layers(config)
    metadata = {key.format(arch=architecture.name): value for key, value in found.items()}
    return Settings(
        {Keys.General.ARCHITECTURE: architecture.name, **metadata}, tensors, habits.needs_head
    )


def _check_fixed(config: Any, architecture: Architecture, habits: Habits, head: int) -> None:
    layers = config.num_hidden_layers
    wide = config.hidden_size // config.num_attention_heads
    fixed = {
        **_ALWAYS,
        **dict.fromkeys(("hidden_act", "hidden_activation"), habits.activations),
        "query_pre_attn_scalar": (wide if layers == architecture.wide_depth else head,),
        "linear_value_head_dim": (getattr(config, "linear_key_head_dim", None),),
        "no_rope_layers": ([int(layer % 4 != 3) for layer in range(layers)],),
        **{name: (value,) for name, value in architecture.implied.items()},
        **habits.fixed,
    }
    for name, allowed in fixed.items():
        if (value := getattr(config, name, allowed[0])) not in allowed:
            raise _refusal(f"it takes {name} for {allowed[0]!r}, and the config has {value!r}")


def _window(config: Any, habits: Habits) -> dict[str, Any]:
    window, layers = getattr(config, "sliding_window", None), config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
    slides = [bool(window) and kind == "sliding_attention" for kind in kinds]
    if not habits.window_period:
        if not any(slides) or window >= config.max_position_embeddings:
            return {}
        notice(
            f"llama.cpp ignores this model's sliding window, so the file's context ends at "
            f"{window} tokens, within which the window hides nothing"
        )
        return {_LLM.CONTEXT_LENGTH: window}
    found = {_ATTENTION.SLIDING_WINDOW: window or config.max_position_embeddings}
    period = _period(slides, habits.window_period)
    return found | (
        {} if period == habits.window_period else {_ATTENTION.SLIDING_WINDOW_PATTERN: period}
    )


def _recurrent_layers(config: Any) -> dict[str, Any]:
    """Which layers have a convolution or linear attention in place of attention."""
    kinds = getattr(config, "layer_types", None) or ()
    if "conv" in kinds:
        return {
            _ATTENTION.HEAD_COUNT_KV: [config.num_key_value_heads * (k != "conv") for k in kinds]
        }
    if not hasattr(config, "linear_value_head_dim"):
        return {}
    return {
        _SSM.INNER_SIZE: config.linear_num_value_heads * config.linear_value_head_dim,
        _LLM.FULL_ATTENTION_INTERVAL: _period([kind == "linear_attention" for kind in kinds], 4),
    }


def _period(is_other: list[bool], usual: int) -> int:
    """The `n` for which each `n`-th layer has full attention, and all others have not."""
    for period in (usual, *range(1, len(is_other) + 2)):
        if is_other == [(layer + 1) % period != 0 for layer in range(len(is_other))]:
            return period
    raise _refusal("its layer_types follow no period")


def _rotary(
    model: Any, config: Any, head: int, habits: Habits
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    by_layer = config.rope_parameters
    rope = by_layer.get("full_attention", by_layer)
    kind, theta = rope.get("rope_type", "default"), float(rope["rope_theta"])
    width = int(head * rope.get("partial_rotary_factor", 1.0))
    found: dict[str, Any] = {_ROPE.DIMENSION_COUNT: width, _ROPE.FREQ_BASE: theta}
    rotary = model.get_decoder().rotary_emb
    if sections := getattr(rotary, "mrope_section", None):
        found[_ROPE.DIMENSION_SECTIONS] = [*sections, 0, 0, 0][:4]
    if local := by_layer.get("sliding_attention"):
        if local.get("rope_type", "default") != "default":
            raise _refusal("it does not scale the rotary angles of layers with a window")
        found[_ROPE.FREQ_BASE_SWA] = float(local["rope_theta"])
    if kind in ("default", "dynamic"):  # They differ only beyond the model's context.
        return found, {}
    if kind == "linear":
        return found | {_ROPE.SCALING_TYPE: kind, _ROPE.SCALING_FACTOR: float(rope["factor"])}, {}
    prefix = "full_attention_" * (rope is not by_layer)
    amplitude = float(getattr(rotary, f"{prefix}attention_scaling"))
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    if kind == "yarn" and (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1) == (32, 1):
        factor = float(rope.get("factor") or config.max_position_embeddings / original)
        found |= {_ROPE.SCALING_TYPE: kind, _ROPE.SCALING_FACTOR: factor}
        found[_ROPE.SCALING_ORIG_CTX_LEN] = original
        if not rope.get("truncate", True):
            notice(
                "llama.cpp rounds YaRN's bounds, unlike this model, so its logits differ a little"
            )
        # llama.cpp multiplies by YaRN's usual amplitude itself.
        if not math.isclose(rest := amplitude / (1 + 0.1 * math.log(max(factor, 1))), 1):
            found[_ROPE.SCALING_ATTN_FACTOR] = rest
        return found, {}
    if kind not in habits.rope_types:
        raise _refusal(f"it has no {kind} scaling with these rope_parameters")
    if kind == "longrope":
        found |= {_ROPE.SCALING_ORIG_CTX_LEN: original, _ROPE.SCALING_ATTN_FACTOR: amplitude}
        return found, {
            f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"], dtype=torch.float32)
            for each in ("long", "short")
        }
    unscaled = theta ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
    return found, {"rope_freqs.weight": (unscaled / rotary.inv_freq.cpu()).float()}


def _refusal(problem: str) -> ModelError:
    return ModelError(f"llama.cpp would not compute what this model does: {problem}. {ELSEWHERE}")
