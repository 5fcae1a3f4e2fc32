"""The default config of each causal-LM family of the installed transformers."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

FAMILIES = tuple(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def default_config(family):
    """As a decoder, and with the fields filled in that a default leaves open but a model needs."""
    config = transformers.AutoConfig.for_model(family)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
    text = config.get_text_config() if "text_config" in vars(config) else config
    fields = vars(text)
    if hasattr(text, "is_decoder") or config.is_encoder_decoder:
        text.is_decoder, text.is_encoder_decoder = True, False
    heads = fields.get("num_attention_heads")
    usual = {"num_key_value_heads": heads, "n_routed_experts": 8, "num_experts_per_tok": 2,
             "n_shared_experts": 1}  # fmt: skip
    if isinstance(heads, int) and "hidden_size" in fields:
        usual["head_dim"] = fields["hidden_size"] // heads
    for name, value in usual.items():
        if fields.get(name, 0) is None:
            setattr(text, name, value)
    return config
