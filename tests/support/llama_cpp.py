"""The real llama.cpp, and tiny random models that it can run and quantize."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from lorapass.export.gguf.model_file import write_model
from lorapass.pretrained.gguf.requirement import has_gguf_tables
from tests.support.checkpoints import tiny_tokenizer
from tests.support.models import randomized

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-results"), reason="llama.cpp is not on the PATH"
)
_TOO_OLD = "this transformers lacks the tables of GGUF"
needs_gguf_tables = pytest.mark.skipif(not has_gguf_tables(), reason=_TOO_OLD)
TEXT = "What is it? It is Paris. Be brief. Hello there, 12 + 345!"

# Rows of 256 values take the types of a Q4_K_M file. Shorter ones take Q5_0 and Q8_0 there.
_DENSE = {
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_NARROW_HEADS = {**_DENSE, "head_dim": 32}
_GEMMA = {**_NARROW_HEADS, "query_pre_attn_scalar": 32, "sliding_window": 5}
_SPARSE = {"num_experts_per_tok": 2, "num_local_experts": 4}
_QWEN_SPARSE = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 64}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0,
            "attention_multiplier": 0.1}  # fmt: skip
_ORIGINAL = {"original_max_position_embeddings": 128}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_HYBRID = {
    **_NARROW_HEADS,
    **_rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
GGUF_FAMILIES = {
    "llama": ("llama", {**_NARROW_HEADS, "tie_word_embeddings": True}),
    "llama-biased": ("llama", {**_DENSE, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", _DENSE | _rope("llama3", factor=8.0, low_freq_factor=1.0,
                                       high_freq_factor=4.0, **_ORIGINAL)),
    "llama-linear": ("llama", _DENSE | _rope("linear", factor=4.0)),
    "llama-yarn": ("llama", _DENSE | _rope("yarn", factor=4.0, **_ORIGINAL)),
    "mistral": ("mistral", {**_NARROW_HEADS, "sliding_window": None}),
    "mixtral": ("mixtral", _DENSE | _SPARSE),
    "smollm3": ("smollm3", {**_DENSE, "num_hidden_layers": 4}),
    "qwen2": ("qwen2", _DENSE),
    "qwen2-moe": ("qwen2_moe", {**_DENSE, **_QWEN_SPARSE, "shared_expert_intermediate_size": 96}),
    "qwen3": ("qwen3", _NARROW_HEADS),
    "qwen3-moe": ("qwen3_moe", {**_NARROW_HEADS, **_QWEN_SPARSE, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", {**_HYBRID, **_QWEN_SPARSE,
                                         "shared_expert_intermediate_size": 96}),
    "lfm2": ("lfm2", {**_DENSE, "intermediate_size": 300, "block_multiple_of": 32,
                      "layer_types": ["conv", "full_attention"]}),
    "gemma": ("gemma", _NARROW_HEADS),
    "gemma2": ("gemma2", {**_GEMMA, "final_logit_softcapping": 4.0, "attn_logit_softcapping": 3.0,
                          "attn_implementation": "eager"}),
    "gemma3": ("gemma3_text", {**_GEMMA, "num_hidden_layers": 6, "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0}}}),
    "phi2": ("phi", {**_DENSE, "num_key_value_heads": 4}),
    "phi3": ("phi3", _DENSE),
    "phi3-longrope": ("phi3", {**_DENSE, "original_max_position_embeddings": 256} | _rope(
        "longrope", partial_rotary_factor=0.75, short_factor=[1 + i / 8 for i in range(24)],
        long_factor=[2.0 + i for i in range(24)])),
    "granite": ("granite", _DENSE | _GRANITE),
    "granite-moe": ("granitemoe", _DENSE | _GRANITE | _SPARSE),
    "olmo2": ("olmo2", _DENSE),
    "olmoe": ("olmoe", {**_DENSE, "num_key_value_heads": 4, "num_experts": 4,
                        "num_experts_per_tok": 2}),
    "starcoder2": ("starcoder2", _DENSE),
    "gpt-oss": ("gpt_oss", {**_NARROW_HEADS, **_SPARSE, "sliding_window": 5}
                | _rope("yarn", factor=4.0, truncate=True, **_ORIGINAL)),
}  # fmt: skip


def tiny_gguf_model(family, tokenizer=None, **overrides):
    """A model in eval mode, with a row for each token of `tiny_tokenizer` or of yours."""
    model_type, settings = GGUF_FAMILIES[family]
    tokenizer = tokenizer or tiny_tokenizer()
    tokens = {f"{n}_token_id": getattr(tokenizer, f"{n}_token_id") for n in ("bos", "eos", "pad")}
    settings = {"vocab_size": len(tokenizer), **tokens, **settings, **overrides}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return randomized(transformers.AutoModelForCausalLM.from_config(config)).eval()


def write_gguf(path, model, tokenizer=None, type="F16"):
    """Write the model as F32, F16 or Q8_0, and return `path`. Without the tables, skip."""
    if not has_gguf_tables():
        pytest.skip(_TOO_OLD)
    write_model(path, model, tokenizer or tiny_tokenizer(), gguf.GGMLQuantizationType[type])
    return path


def quantize(source, target, type="Q4_K_M", *flags):
    """Have llama-quantize write `target`, and return that."""
    _run("llama-quantize", *flags, source, target, type, 1)
    return target


def run_llama_cpp(model, text=TEXT, adapter=None):
    """The ids `[1, tokens]` that llama.cpp makes of a text, and its logits `[1, tokens, rows]`.

    Special tokens in the text are not parsed. Activations are rounded only as the weights ask.
    """
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "results.gguf")
        _run(
            *("llama-results", "-m", model, "-o", out, "-p", text, "-c", 256, "-t", 1),
            *("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-fit", "off"),
            *(("--lora", adapter) if adapter else ()),
        )
        found = {each.name: torch.tensor(each.data) for each in gguf.GGUFReader(out).tensors}
    ids = found["tokens"].long().view(1, -1)
    return ids, found["logits"].reshape(*ids.shape, -1)


def llama_cpp_ids(model, text):
    """The ids of a text, in which special tokens are parsed."""
    flags = ("--ids", "--stdin", "--no-escape", "--log-disable")
    printed = _run("llama-tokenize", "-m", model, *flags, input=text.encode())
    return [int(each) for each in printed.strip().strip("[]").split(",")]


def relative_error(logits, expected):
    return float((logits - expected).norm() / expected.norm())


def _run(*arguments, input=b""):
    done = subprocess.run(list(map(str, arguments)), input=input, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode()
