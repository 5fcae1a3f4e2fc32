"""Train a tiny model of a family, save it, load it in PEFT, merge it, and compare the logits."""

import peft
import torch
import transformers
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import lorapass
from lorapass.export.merged_checkpoint import merge_checkpoint
from lorapass.pretrained.skeleton import build_skeleton
from lorapass.utils.text import one_line
from lorapass.verifying.samples import ragged_batch, randomize_adapter, randomize_weights
from lorapass.verifying.shrinking import shrunken_configs
from tests.adapters.subjects import read_json, tensors_in
from tests.families.configs import default_config
from tests.support.reference import relative_error

# A multimodal checkpoint declares the class with the towers.
DECLARED = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
_PLAN = lorapass.Plan(rank=2, alpha=3, quant="none", precision="fp32")
_MOST_PARAMETERS = 40_000_000
_AUTO_CLASSES = {
    None: peft.AutoPeftModel,
    "CAUSAL_LM": peft.AutoPeftModelForCausalLM,
    "SEQ_2_SEQ_LM": peft.AutoPeftModelForSeq2SeqLM,
}


class NothingToCompare(Exception):
    """transformers has no tiny model that trains on text, or PEFT fails on it by itself."""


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
    raise NothingToCompare(reasons[0])


def _save_random(kind, config, folder):
    skeleton = build_skeleton(config, kind)
    assert skeleton.num_parameters() < _MOST_PARAMETERS, "it stays too large"
    _fit_rotary_sections(skeleton, config.get_text_config())
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0  # RWKV would write to its weights in eval mode, which is refused.
    torch.manual_seed(0)
    plain = kind._from_config(config, dtype=torch.float32)
    randomize_weights(plain, 0)
    batch = ragged_batch(plain, _PLAN)
    plain.save_pretrained(folder)
    torch.testing.assert_close(_logits(kind.from_pretrained(folder), batch), _logits(plain, batch))
    plain.train()(**batch).loss.backward()
    return batch


def _fit_rotary_sections(skeleton, text_config):
    """Where a config leaves them out, the model's default is for heads of the full size."""
    for module in skeleton.modules():
        if hasattr(module, "mrope_section") and "mrope_section" not in text_config.rope_parameters:
            text_config.rope_parameters["mrope_section"] = [len(module.inv_freq) - 2, 1, 1]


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

    auto = _AUTO_CLASSES[read_json(adapter / "adapter_config.json")["task_type"]]
    in_peft = auto.from_pretrained(adapter)
    assert type(in_peft.get_base_model()) is kind
    assert read_json(out / "config.json")["architectures"] == [kind.__name__]
    is_untied = (
        len({read_json(f / "config.json").get("tie_word_embeddings") for f in (base, out)}) > 1
    )
    had, has = (tensors_in(each).keys() for each in (base, out))
    assert has > had if is_untied else has == had
    effect = relative_error(untrained, trained)
    assert effect > 1e-3
    limit = min(1e-4, effect / 100)
    assert relative_error(_logits(kind.from_pretrained(out), batch), trained) < limit
    error = relative_error(_logits(in_peft, batch), trained)
    if error >= limit and not _reloads_its_own(in_peft, auto, folder / "peft", batch):
        raise NothingToCompare("PEFT does not reload an adapter of its own on this class")
    assert error < limit, f"PEFT is off by {error:.1e}, where the adapter gives {effect:.1e}"


def _reloads_its_own(in_peft, auto, folder, batch):
    for name, parameter in in_peft.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
    in_peft.save_pretrained(folder)
    return (
        relative_error(_logits(auto.from_pretrained(folder), batch), _logits(in_peft, batch)) < 1e-4
    )


def _logits(model, batch):
    with torch.no_grad():
        return model.eval()(**batch).logits[batch["attention_mask"].bool()]
