"""The architectures of llama.cpp whose files we understand, and what no file says about them.

Each gives llama.cpp's own logits in `tests/pretrained/gguf`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lorapass.errors import ModelError


class Architecture(NamedTuple):
    """One of llama.cpp's architectures, with the `model_types` of transformers that it runs.

    With `pairs_rotary`, the rows of q and k are ordered so that neighbours turn together. Norms are
    stored plus `norm_offset`. `implied` has the config's settings that llama.cpp takes for granted.
    A model of `wide_depth` layers scales its attention by its own width and not by its heads':
    llama.cpp knows Gemma's 27B models by that depth.
    """

    name: str
    model_types: tuple[str, ...]
    pairs_rotary: bool = False
    norm_offset: int = 0
    implied: Mapping[str, Any] = {}
    wide_depth: int = 0


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("llama", ("llama", "mixtral", "mistral"), pairs_rotary=True),
        Architecture("granite", ("granite",), pairs_rotary=True),
        Architecture("granitemoe", ("granitemoe",), pairs_rotary=True),
        Architecture("smollm3", ("smollm3",), pairs_rotary=True),
        Architecture("olmo2", ("olmo2",)),
        Architecture("olmoe", ("olmoe",), implied={"norm_topk_prob": False}),
        Architecture("starcoder2", ("starcoder2",)),
        Architecture("phi2", ("phi",)),
        Architecture("gemma", ("gemma",), norm_offset=1),
        Architecture("qwen2", ("qwen2",)),
        Architecture("qwen2moe", ("qwen2_moe",), implied={"norm_topk_prob": False}),
        Architecture("qwen3", ("qwen3",)),
        Architecture("qwen3moe", ("qwen3_moe",), implied={"norm_topk_prob": True}),
        Architecture("qwen35", ("qwen3_5_text",), norm_offset=1),
        Architecture("qwen35moe", ("qwen3_5_moe_text",), norm_offset=1),
        Architecture("lfm2", ("lfm2",)),
        Architecture("gemma2", ("gemma2",), norm_offset=1, wide_depth=46),
        Architecture("gemma3", ("gemma3_text",), norm_offset=1, wide_depth=62),
        Architecture("phi3", ("phi3",)),
        Architecture("gpt-oss", ("gpt_oss",)),
    )
}


def architecture_of(config: Any) -> Architecture:
    """The architecture under which llama.cpp runs a model with this config."""
    for each in ARCHITECTURES.values():
        if config.get_text_config().model_type in each.model_types:
            return each
    known = sorted(name for each in ARCHITECTURES.values() for name in each.model_types)
    raise ModelError(
        f"lorapass does not know how GGUF lays out a model of type {config.model_type!r}, "
        f"but only {', '.join(known)}"
    )
