"""A pretrained model's processor for images, and the class of the model that reads them."""

import copy
from typing import Any

import transformers

from lorapass.errors import ModelError, RunError, did_you_mean
from lorapass.pretrained.opening import Pretrained
from lorapass.pretrained.repository import read_json_object
from lorapass.pretrained.skeleton import declared_class
from lorapass.utils.image_settings import FLAG, parse_image_settings
from lorapass.utils.text import one_line

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def reads_images(pretrained: Pretrained) -> bool:
    """Whether it answers conversations with images, and has the files of a processor for them."""
    return _class_for_images(pretrained.config) is not None and any(
        map(pretrained.repository.fetch, PROCESSOR_FILES)
    )


def open_processor(pretrained: Pretrained, tokenizer: Any, settings: str | None = None) -> Any:
    """The model's processor, around this tokenizer. `settings` are as for `--image-settings`."""
    processor = _load(pretrained, tokenizer, {})
    if not (changes := parse_image_settings(settings)):
        return processor
    # They may come with an adapter, so no other argument of `from_pretrained` may be among them.
    known = sorted(processor.image_processor.valid_kwargs.__annotations__)
    for name in changes.keys() - known:
        hint = did_you_mean(name, known) or f" It has {', '.join(known)}"
        raise RunError(f"{FLAG}: the model's image processor has no setting {name!r}.{hint}")
    processor = _load(pretrained, tokenizer, copy.deepcopy(changes))  # It may write to them.
    for name in (name for name, value in changes.items() if _is_overruled(processor, name, value)):
        raise RunError(f"{FLAG}: the model's processor overrules {name!r} by another setting")
    return processor


def _is_overruled(processor: Any, name: str, value: Any) -> bool:
    """As Qwen-VL's `size` is by a `max_pixels` in its files."""
    at_each_call = getattr(processor.valid_processor_kwargs, "_defaults", {}).get(
        "images_kwargs", {}
    )
    kept = (processor.image_processor.to_dict() | at_each_call).get(name, value)
    return type(kept) is type(value) and kept != value


def _load(pretrained: Pretrained, tokenizer: Any, changes: dict[str, Any]) -> Any:
    repository = pretrained.repository
    try:
        kind = _processor_class(pretrained)
        videos = {name: _NoVideos() for name in kind.get_attributes() if "video" in name}
        return (_taking_any_parts(kind) if videos else kind).from_pretrained(
            repository.name if repository.revision else repository.folder,
            revision=repository.revision or "main",
            trust_remote_code=False,
            tokenizer=tokenizer,
            **videos,
            **changes,
        )
    except Exception as error:  # Each processor has errors of its own.
        raise ModelError(
            f"model {pretrained.name!r} has no processor that can be loaded: {one_line(error)}"
        ) from error


def skeleton_of(pretrained: Pretrained, images: bool | None) -> Any:
    """A skeleton. For `images` it has the vision tower, which some causal LMs leave out."""
    return pretrained.skeleton(_class_for_images(pretrained.config) if images else None)


def _class_for_images(config: Any) -> Any:
    usual = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if usual is None or config.is_encoder_decoder:
        return None
    declared = declared_class(config)
    return declared if declared is not None and issubclass(declared, usual) else usual


def _processor_class(pretrained: Pretrained) -> Any:
    """The class that its files name, or else that of its type of model."""
    files = filter(None, map(pretrained.repository.fetch, PROCESSOR_FILES))
    names = (read_json_object(file).get("processor_class") for file in files)
    named = getattr(transformers, str(next(filter(None, names), None)), None)
    is_known = isinstance(named, type) and issubclass(named, transformers.ProcessorMixin)
    return named if is_known else transformers.PROCESSOR_MAPPING[type(pretrained.config)]


class _NoVideos(dict[str, Any]):
    """A stand-in for the video processor that some processors insist on: it needs torchvision."""

    model_input_names = ()


def _taking_any_parts(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
