"""The class of transformers that a stored adapter was trained on."""

from collections.abc import Mapping
from typing import Any

import transformers

from lorapass.adapters.keys import PREFIX
from lorapass.adapters.stored import HEAD_SETTINGS, StoredAdapter
from lorapass.decide.declared_classes import declared_classes
from lorapass.errors import AdapterError
from lorapass.peft_format.files import CONFIG_FILE, adapted_modules
from lorapass.peft_format.lora_config import TASK_HEADS
from lorapass.pretrained import Pretrained
from lorapass.pretrained.skeleton import class_named

_MAPPING_OF_TASK = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
}
_HEADS = {name for names in TASK_HEADS.values() for name in names}


def skeleton_for(adapter: StoredAdapter, pretrained: Pretrained, usual: Any) -> Any:
    """A skeleton of the adapter's class. `usual` is the checkpoint's own, which may be right."""
    kind = _stated_class(adapter, pretrained.config) or _needed_class(adapter, pretrained, usual)
    if kind.config_class is not type(pretrained.config):
        return usual
    settings = {} if kind.can_generate() else _head_settings(adapter)
    return usual if kind is type(usual) and not settings else pretrained.skeleton(kind, **settings)


def _stated_class(adapter: StoredAdapter, config: Any) -> Any:
    mapping = adapter.config.get("auto_mapping")
    stated = mapping.get("base_model_class") if isinstance(mapping, Mapping) else None
    if kind := class_named(adapter.record.model.get("class", stated)):
        return kind
    return _class_of_task(str(adapter.config.get("task_type")), config)


def _class_of_task(task: str, config: Any) -> Any:
    classes = _MAPPING_OF_TASK.get(task)
    kind = getattr(transformers, classes).get(type(config), None) if classes else None
    return kind[0] if isinstance(kind, tuple) else kind


def _needed_class(adapter: StoredAdapter, pretrained: Pretrained, usual: Any) -> Any:
    """The class that the tensors need, for an adapter that names none."""
    modules = dict(usual.named_modules())
    if {path.split(".")[0] for path in _head_weights(adapter)} - modules.keys():
        return _class_with_head(adapter, pretrained)
    declared = declared_classes(usual).get("")
    unknown = adapted_modules(adapter.for_model(usual).tensors) - modules.keys()
    return declared.kind if declared and unknown & set(declared.modules) else type(usual)


def _class_with_head(adapter: StoredAdapter, pretrained: Pretrained) -> Any:
    """The class of the only task that fits. Sequence and token classifiers can look alike."""
    kinds = {task: _class_of_task(task, pretrained.config) for task in TASK_HEADS}
    tasks = [
        task for task, kind in kinds.items() if kind and _fits(adapter, pretrained.skeleton(kind))
    ]
    if len(tasks) == 1:
        return kinds[tasks[0]]
    remedy = (
        f"set task_type to {' or '.join(tasks)} in its {CONFIG_FILE}"
        if tasks
        else "transform the model that it was trained on, load it, and use lorapass.merge"
    )
    raise AdapterError(f"{adapter.folder} has a new head, and names no class for it: {remedy}")


def _fits(adapter: StoredAdapter, model: Any) -> bool:
    """Whether the model has all adapted modules, and each stored head with just those tensors."""
    paths = {key.removeprefix(PREFIX) for key in adapter.tensors if ".lora_" not in key}
    heads = {path.split(".")[0] for path in _head_weights(adapter)}
    ours, theirs = (
        {p for p in each if p.split(".")[0] in heads} for each in (model.state_dict(), paths)
    )
    return ours == theirs and adapted_modules(adapter.tensors) <= dict(model.named_modules()).keys()


def _head_weights(adapter: StoredAdapter) -> list[str]:
    paths = (key.removeprefix(PREFIX) for key in adapter.tensors if ".lora_" not in key)
    return sorted(p for p in paths if p.split(".")[0] in _HEADS and p.endswith(".weight"))


def _head_settings(adapter: StoredAdapter) -> dict[str, Any]:
    """The config's settings for the head. Unless recorded, its size tells the label count."""
    if "settings" not in adapter.record.model:
        rows = [adapter.rows_of(path) or 0 for path in _head_weights(adapter)]
        return {"num_labels": min(rows)} if rows else {}
    try:
        recorded = adapter.record.model["settings"]
        settings = {name: recorded[name] for name in HEAD_SETTINGS if name in recorded}
        labels = {int(number): label for number, label in settings.pop("id2label", {}).items()}
        numbers = {label: number for number, label in labels.items()}
    except (TypeError, ValueError, AttributeError):
        raise AdapterError(f"{adapter.folder} has a damaged record of its labels") from None
    return settings | ({"id2label": labels, "label2id": numbers} if labels else {})
