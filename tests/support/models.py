"""Tiny random models with no square layer, no zero bias and no unit norm weight."""

import pytest
import torch
import transformers

VOCABULARY = 131

_SMALL = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_LLAMA_LIKE = {
    "hidden_size": 48,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_FALCON = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 6}

FAMILIES = {
    "llama": ("llama", {**_LLAMA_LIKE, "head_dim": 12, "tie_word_embeddings": True}),
    "qwen2": ("qwen2", _LLAMA_LIKE),
    "gemma2": ("gemma2", {**_LLAMA_LIKE, "head_dim": 12, "sliding_window": 5,
                          "final_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "phi3": ("phi3", _LLAMA_LIKE),
    "gpt2": ("gpt2", {"n_embd": 48, "num_hidden_layers": 2, "n_head": 6, **_NO_DROPOUT}),
    "falcon": ("falcon", {**_FALCON, "bias": True}),
    "bloom": ("bloom", {"hidden_size": 48, "num_hidden_layers": 2, "n_head": 6}),
}  # fmt: skip
# Each packs or groups its heads in a way of its own.
MORE_FAMILIES = {
    "llama-9-3": ("llama", {**_LLAMA_LIKE, "hidden_size": 72, "num_attention_heads": 9,
                            "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}),
    "llama-2-1": ("llama", {**_LLAMA_LIKE, "num_attention_heads": 2, "num_key_value_heads": 1}),
    "qwen3": ("qwen3", {**_LLAMA_LIKE, "head_dim": 12}),
    "neox": ("gpt_neox", {**_FALCON, "intermediate_size": 88, "rotary_pct": 0.5}),
    "falcon-grouped": ("falcon", {**_FALCON, "new_decoder_architecture": True, "num_kv_heads": 3}),
    "falcon-alibi": ("falcon", {**_FALCON, "alibi": True, "multi_query": False,
                                "parallel_attn": False, "bias": True}),
    "olmo2": ("olmo2", _LLAMA_LIKE),
    "gemma3": ("gemma3_text", {**_LLAMA_LIKE, "head_dim": 12, "sliding_window": 5}),
}  # fmt: skip

_SPARSE = {**_LLAMA_LIKE, "intermediate_size": 40, "num_experts_per_tok": 2}
_SHARED = {"moe_intermediate_size": 40, "num_experts": 6, "intermediate_size": 56}
EXPERT_FAMILIES = {
    "mixtral": ("mixtral", {**_SPARSE, "num_local_experts": 6}),
    "qwen3-moe": ("qwen3_moe", {**_SPARSE, **_SHARED, "head_dim": 12}),
    "olmoe": ("olmoe", {**_SPARSE, "num_experts": 6}),
    "qwen2-moe": ("qwen2_moe", {**_SPARSE, **_SHARED, "shared_expert_intermediate_size": 56}),
    "granite-moe": ("granitemoe", {**_SPARSE, "num_local_experts": 6}),
    "gpt-oss": ("gpt_oss", {**_SPARSE, "num_local_experts": 6, "head_dim": 12,
                            "sliding_window": 5}),
    "llama4": ("llama4_text", {**_SPARSE, "num_local_experts": 6, "head_dim": 12,
                               "intermediate_size_mlp": 56}),
    "deepseek3": ("deepseek_v3", {**_SPARSE, "n_routed_experts": 6, "moe_intermediate_size": 40,
                                  "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0,
                                  "num_key_value_heads": 6, "q_lora_rank": 24, "kv_lora_rank": 20,
                                  "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 12}),
    "jetmoe": ("jetmoe", {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2,
                          "num_key_value_heads": 2, "kv_channels": 12, "num_local_experts": 6}),
}  # fmt: skip


def tiny_model(family, **overrides):
    model_type, settings = (FAMILIES | MORE_FAMILIES | EXPERT_FAMILIES)[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**_SMALL, **settings, **overrides})
    return randomized(transformers.AutoModelForCausalLM.from_config(config))


def randomized(model):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model.train()


def ragged_batch(lengths=(13, 7, 10), seed=0):
    """Right-padded rows whose first two tokens are a prompt."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    labels = ids.masked_fill(~mask, -100)
    labels[:, :2] = -100
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def quick_and_slow(cases, quick):
    """Parameters for a test. Each case traces a model, so only some are in the quick checks."""
    assert set(quick) <= set(cases)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else (case,)),
            marks=[] if case in quick else pytest.mark.slow,
        )
        for case in cases
    ]
