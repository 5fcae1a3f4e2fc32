"""Tiny bases, wrappers around them, and the checks that these tests share."""

import json

import safetensors.torch
import torch
import transformers
from click.testing import CliRunner
from torch import nn

import lorapass
from lorapass.cli import main
from tests.support.models import VOCABULARY, ragged_batch, randomized, tiny_model
from tests.support.reference import randomize_adapter

EXACT = {"quant": "none", "precision": "fp32", "rank": 2}
IDS = ragged_batch((6, 6))["input_ids"]


def adapted(plain, **settings):
    model = lorapass.transform(plain, lorapass.Plan(**EXACT | settings))
    randomize_adapter(model)
    return model


def llama(**changes):
    return tiny_model("llama", **{"num_hidden_layers": 1, **changes})


def save_distilbert(folder):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=VOCABULARY, dim=32, hidden_dim=48, n_layers=1, n_heads=2
    )
    randomized(transformers.DistilBertForMaskedLM(config)).save_pretrained(folder)
    return folder


def save_multimodal(folder):
    """Its causal LM is the text part alone, under other paths."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1]}  # fmt: skip
    text = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16,
            "num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 2,
            "num_key_value_heads": 1, "rope_parameters": rope}  # fmt: skip
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2,
              "out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}  # fmt: skip
    torch.manual_seed(0)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    randomized(transformers.Qwen3_5ForConditionalGeneration(config)).save_pretrained(folder)
    return folder


class Pooled(nn.Module):
    """A wrapper as sentence encoders are, with a head of its own or with none."""

    def __init__(self, base, has_head=False):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(base)
        self.out = nn.Linear(32, 5) if has_head else nn.Identity()

    def forward(self, input_ids, labels=None):
        logits = self.out(self.encoder(input_ids).last_hidden_state.mean(1))
        loss = {} if labels is None else {"loss": nn.functional.cross_entropy(logits, labels)}
        return {**loss, "logits": logits}


def outputs(model, inputs=IDS):
    with torch.no_grad():
        result = model.eval()(inputs)
    return result if isinstance(result, torch.Tensor) else next(iter(result.values()))


def assert_same(first, second, inputs=IDS):
    torch.testing.assert_close(
        outputs(first, inputs), outputs(second, inputs), atol=1e-4, rtol=1e-4
    )


def run_merge(folder, *flags, base="base", adapter="adapter", out="out"):
    paths = ("--model", folder / base, "--adapter", folder / adapter, "--out", folder / out)
    return CliRunner().invoke(main, list(map(str, ("merge", *paths, *flags))))


def merged(folder, *flags, **names):
    """The merged checkpoint, as the class that it declares, with nothing missing or left over."""
    result, out = run_merge(folder, *flags, **names), folder / names.get("out", "out")
    assert result.exit_code == 0, result.output or result.exception
    kind = getattr(transformers, read_json(out / "config.json")["architectures"][0])
    model, report = kind.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    return model


def read_json(path):
    return json.loads(path.read_text())


def tensors_in(folder):
    files = (safetensors.torch.load_file(path) for path in folder.glob("*.safetensors"))
    return {key: tensor for tensors in files for key, tensor in tensors.items()}
