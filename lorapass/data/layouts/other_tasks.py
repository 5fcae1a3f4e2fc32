"""Refuses rows that were made for another task than learning their answers."""

from collections.abc import Mapping
from typing import Any

from lorapass.data.layouts.images import IMAGE_FIELDS
from lorapass.data.values import FileError

_MEDIA = {
    f"{medium}{ending}"
    for medium in ("image", "img", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_1", "_bytes", "_base64")
}
VERDICTS = ("label", "kto_tag", "is_correct", "is_desirable")
FALSE = ("false", "0", "0.0", "-1")
CLASS_LABELS = ("label", "labels", "label_text", "label_name", "class", "category", "sentiment")


def refuse_media(fields: Mapping[str, Any], has_images: bool = False) -> None:
    """Refuse unread audio, video or images. Beside images that are read, others only name them."""
    for name in sorted(_MEDIA.intersection(fields).difference(IMAGE_FIELDS * has_images)):
        if fields[name] and str(fields[name]).strip() not in ("", "[]"):
            raise FileError(
                f"it has {name!r}, but only text, and the images of a request, are trained on: the "
                "model would learn to speak of what it was not shown. If the text stands alone, "
                "remove that field, or give --text-column"
            )


def false_verdict(fields: Mapping[str, Any], label_is_index: bool) -> str | None:
    """The field that labels the answer false. The index of a class or choice is no verdict."""
    for name in VERDICTS:
        # A `label` of "no" may be the class of a question.
        of_label = FALSE[:1] if label_is_index else FALSE
        falsehoods = of_label if name == "label" else (*FALSE, "no")
        if str(fields.get(name)).strip().lower() in falsehoods:
            return name
    return None


def refuse_false_answer(fields: Mapping[str, Any], label_is_index: bool) -> None:
    if name := false_verdict(fields, label_is_index):
        raise FileError(
            f"its answer is labelled false ({name!r} is {fields[name]!r}), but would be imitated. "
            f"--objective kto learns from a label for each row. Otherwise remove such rows, or "
            f"{name!r} if it is no verdict"
        )


def preference_error() -> FileError:
    return FileError(
        "'chosen' and 'rejected' are preference data, for --objective dpo or orpo. To imitate the "
        "chosen answers, give --completion-column chosen or, if it holds whole dialogues, "
        "--messages-column chosen"
    )
