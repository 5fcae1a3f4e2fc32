"""llama.cpp computes what transformers does from the whole files that we write."""

import pytest
import torch

from lorapass.errors import ModelError
from lorapass.export.gguf.settings import settings_of
from tests.support.llama_cpp import (
    GGUF_FAMILIES,
    needs_llama_cpp,
    relative_error,
    run_llama_cpp,
    tiny_gguf_model,
    write_gguf,
)
from tests.support.models import quick_and_slow

# llama.cpp looks GELU up in a table of fp16 values. The other families agree to 2e-6.
TOLERANCE = 1e-3
QUICK = ["llama-yarn", "mixtral", "qwen2-moe", "lfm2", "gemma3", "phi3-longrope", "granite"]


@needs_llama_cpp
@pytest.mark.parametrize("family", quick_and_slow(GGUF_FAMILIES, QUICK))
@torch.no_grad()
def test_llama_cpp_gives_the_logits_of_transformers(family, tmp_path):
    model = tiny_gguf_model(family)
    ids, logits = run_llama_cpp(write_gguf(tmp_path / "model.gguf", model, type="F32"))
    assert relative_error(logits, model(ids).logits) < TOLERANCE


def test_the_rounding_of_yarns_bounds_is_told(notices):
    rope = GGUF_FAMILIES["gpt-oss"][1]["rope_parameters"] | {"truncate": False}
    settings_of(tiny_gguf_model("gpt-oss", rope_parameters=rope))
    assert any("YaRN" in text for text in notices())


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen2-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("gemma2", {"query_pre_attn_scalar": 48}, "query_pre_attn_scalar"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"rope_parameters": GGUF_FAMILIES["llama3"][1]["rope_parameters"]}, "llama3"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(family, settings, cause, tmp_path):
    with pytest.raises(ModelError, match=f"{cause}.*lorapass merge"):
        write_gguf(tmp_path / "model.gguf", tiny_gguf_model(family, **settings))
