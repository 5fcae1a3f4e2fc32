"""What is measured."""

from typing import NamedTuple

RANK, ALPHA = 16, 32
CONTENDERS = ("lorapass", "lorapass-recompute", "eager", "eager-recompute", "compiled")
SHAPES = {
    "llama-3-8b": {
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}


class Setting(NamedTuple):
    model: str
    rows: int
    tokens: int
    steps: int
    baseline: str
    profile: bool
