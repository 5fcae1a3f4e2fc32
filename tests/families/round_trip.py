"""Train a tiny model of a family, save it, load it in PEFT, merge it, and compare the logits."""

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import lorapass
from lorapass.merging import merge_checkpoint
from lorapass.pretrained.messages import one_line
from lorapass.pretrained.skeleton import build_skeleton
from lorapass.verifying.samples import ragged_batch, randomize_adapter, randomize_weights
from lorapass.verifying.shrinking import shrunken_configs
from tests.families.configs import default_config
from tests.reference import relative_error
from tests.saving.subjects import read_json, tensors_in

# A multimodal checkpoint declares the class with the towers.
DECLARED = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
_PLAN = lorapass.Plan(rank=2, alpha=3, quant="none", precision="fp32")
_MOST_PARAMETERS = 40_000_000


class NoTinyModel(Exception):
    """Plain transformers does not train, save and reload a shrunken default config on text."""


def save_tiny_base(family, folder):
    """Gives its class, and a batch for it."""
    reasons = []
    try:
        kind = getattr(transformers, DECLARED[family])
        is_multimodal = family in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        config = (
            transformers.AutoConfig.for_model(family) if is_multimodal else default_config(family)
        )
        config.architectures = [kind.__name__]
        for small in shrunken_configs(config, 2, 1):
            try:
                return kind, _save_random(kind, small, folder)
            except Exception as error:
                reasons.append(one_line(small if isinstance(small, Exception) else error))
    except Exception as error:
        reasons.append(one_line(error))
    raise NoTinyModel(reasons[0])


def _save_random(kind, config, folder):
    assert build_skeleton(config, kind).num_parameters() < _MOST_PARAMETERS, "it stays too large"
    torch.manual_seed(0)
    plain = kind._from_config(config, dtype=torch.float32)
    randomize_weights(plain, 0)
    batch = ragged_batch(plain, _PLAN)
    plain.save_pretrained(folder)
    torch.testing.assert_close(_logits(kind.from_pretrained(folder), batch), _logits(plain, batch))
    plain.train()(**batch).loss.backward()
    return batch


def check_round_trip(family, folder):
    base, adapter, out = (folder / name for name in ("base", "adapter", "out"))
    kind, batch = save_tiny_base(family, base)
    model = lorapass.load(base, _PLAN)
    untrained = _logits(model, batch)
    randomize_adapter(model, _PLAN)
    lorapass.step(model.train(), batch)
    torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01).step()
    trained = _logits(model, batch)
    lorapass.save_adapter(model, adapter)
    merge_checkpoint(base, adapter, out, _PLAN)

    has_task = read_json(adapter / "adapter_config.json")["task_type"] == "CAUSAL_LM"
    auto = peft.AutoPeftModelForCausalLM if has_task else peft.AutoPeftModel
    in_peft = auto.from_pretrained(adapter)
    assert type(in_peft.get_base_model()) is kind
    assert read_json(out / "config.json")["architectures"] == [kind.__name__]
    assert tensors_in(out).keys() == tensors_in(base).keys()
    effect = relative_error(untrained, trained)
    assert effect > 1e-3
    for name, other in (("PEFT", in_peft), ("the merge", kind.from_pretrained(out))):
        error = relative_error(_logits(other, batch), trained)
        assert error < min(1e-4, effect / 100), f"{name} is off by {error:.1e}, of {effect:.1e}"


def _logits(model, batch):
    with torch.no_grad():
        return model.eval()(**batch).logits[batch["attention_mask"].bool()]
