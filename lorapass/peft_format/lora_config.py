"""The settings of a plan that a PEFT `LoraConfig` holds. An option that we lack is refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from lorapass.errors import AdapterError

# The settings of a plan that describe the base. An adapter records them.
QUANTIZATION = ("quant", "double_quant", "block_size")

_SETTINGS = {
    "r": "rank",
    "lora_alpha": "alpha",
    "lora_dropout": "dropout",
    "use_rslora": "rslora",
    "use_dora": "dora",
    "rank_pattern": "rank_pattern",
    "alpha_pattern": "alpha_pattern",
    "modules_to_save": "train_modules",
    "exclude_modules": "exclude",
    "target_parameters": "target_parameters",
}
_READ_APART = ("peft_type", "target_modules", "layers_to_transform", "layers_pattern", "task_type")
# They describe a file, or belong to an option that is refused when it is on.
_WITHOUT_EFFECT = (
    *("auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
)
# These initialisations rewrite the base weights, so their adapters do not fit the plain model.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
# PEFT trains whichever of these a model has.
TASK_HEADS = {
    "SEQ_CLS": ("classifier", "score", "pre_classifier"),
    "TOKEN_CLS": ("classifier", "score", "pre_classifier"),
    "QUESTION_ANS": ("qa_outputs",),
}
TASK_CLASSES = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
# By model type. Their fused kernels read these weights, so PEFT takes no adapter on them.
REFUSED_MODULES = dict.fromkeys(
    ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"), ("out_proj",)
)


def settings_of(config: Mapping[str, Any], where: str, is_trained: bool) -> dict[str, Any]:
    """Keyword arguments for `Plan`. How a trained adapter began no longer matters."""
    kind = getattr(config.get("peft_type"), "value", config.get("peft_type"))
    if str(kind).upper() != "LORA":
        raise AdapterError(f"{where}: peft_type is {kind!r}, not 'LORA'")
    for key, kinds in (("r", (int,)), ("lora_alpha", (int, float))):
        if type(config.get(key)) not in kinds or not 0 < config[key] < math.inf:
            raise AdapterError(f"{where}: {key} is {config.get(key)!r}, not a number above 0")
    for key, value in config.items():
        if not _is_implemented(key, value, is_trained):
            raise not_implemented(where, f"{key}={value!r}")
    settings = {ours: config[theirs] for theirs, ours in _SETTINGS.items() if config.get(theirs)}
    task = getattr(config.get("task_type"), "value", config.get("task_type"))
    if (heads := TASK_HEADS.get(str(task))) and not is_trained:
        settings["train_modules"] = [*dict.fromkeys([*settings.get("train_modules", ()), *heads])]
    return {**settings, "targets": _targets(config, where)}


def not_implemented(where: object, feature: str) -> AdapterError:
    """The refusal of one of PEFT's features, with the way to use it all the same."""
    return AdapterError(
        f"{where}: {feature} is not implemented in lorapass. Keep the PEFT model, and use "
        'torch.compile(model, backend="lorapass")'
    )


def _is_implemented(key: str, value: Any, is_trained: bool) -> bool:
    if key == "init_lora_weights":
        return value is True or (is_trained and value in _KEEP_THE_BASE)
    if key == "bias":
        return bool(value == "none")
    return not value or key in _SETTINGS or key in _READ_APART or key in _WITHOUT_EFFECT


def _targets(config: Mapping[str, Any], where: str) -> Any:
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if not targets and config.get("target_parameters"):
        return []
    if not targets:
        raise AdapterError(f"{where}: set target_modules; lorapass has no default for each model")
    if isinstance(targets, str) or not isinstance(targets, list | tuple | set):
        return targets
    names = sorted(set(map(str, targets)))
    if layers is None or layers == []:
        return names
    numbers = "|".join(
        re.escape(str(n)) for n in (layers if isinstance(layers, list) else [layers])
    )
    lists = config.get("layers_pattern") or []
    lists = lists if isinstance(lists, list | tuple) else [lists]
    before = rf"(?:.*?\.)??(?:{'|'.join(map(str, lists))})" if lists else r".*?\.[^.]*"
    # Atomic: only the first number in a name is its layer's.
    return rf"(?>{before}\.(?=\d+\.))(?:{numbers})\.(?:.*\.)?(?:{'|'.join(map(re.escape, names))})"
