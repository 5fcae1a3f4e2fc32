"""Images in conversations, and the tokens and tensors that a model's processor makes of them.

A message has `IMAGE` in the place of each image. The chat template writes the processor's
placeholder there, which the processor replaces by as many tokens as that image needs. Pixels are
decoded only for the call that reads them.
"""

import copy
import functools
import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lorapass.errors import DataError, ModelError

IMAGE = "\ufde8"  # Unicode reserves it for a program's internal use.
# A batch's key for a list with each row's `RowImages`. A processor's own tensors cannot be divided
# by rows: their first dim may count images, tiles or patches.
_ROW_IMAGES = "row_images"

# Pillow hands some others to programs outside.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
# For a look at the tokens alone: the nearest pixel, and no floats.
_CHEAPLY = {"resample": 0, "do_rescale": False, "do_normalize": False}

Size = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Image:
    """An image that has been checked. `digest` is a hash of the bytes that `read` gives."""

    digest: bytes
    size: Size = field(compare=False)
    name: str = field(compare=False, repr=False)
    read: Callable[[], bytes] = field(compare=False, repr=False)

    def pixels(self) -> Any:
        """The image in RGB, as Pillow holds it."""
        content = self.read()
        if digest_of(content) != self.digest:
            raise DataError(f"the image {self.name!r} has changed since it was checked")
        return decoded(content)


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def decoded(content: bytes) -> Any:
    """The image in these bytes as a viewer shows it: upright, in RGB, and on white."""
    import PIL.Image
    import PIL.ImageOps

    PIL.Image.init()
    known = [name for name in _FORMATS if name in PIL.Image.OPEN]
    image: PIL.Image.Image = PIL.Image.open(io.BytesIO(content), formats=known)
    PIL.ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("nothing tells which of its numbers is white. Save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, which leaves all white.
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.has_transparency_data:
        image = PIL.Image.alpha_composite(
            PIL.Image.new("RGBA", image.size, "white"), image.convert("RGBA")
        )
    return image.convert("RGB")


class ImageFormat:
    """A processor's way of writing images as tokens and tensors."""

    def __init__(self, processor: Any) -> None:
        self._processor, self._name = processor, type(processor).__name__
        if not (getattr(processor, "image_token", None) and processor.chat_template):
            raise ModelError(
                f"the model's {self._name} has no chat template, or no token for images, so "
                "nothing tells where an image belongs in a conversation"
            )
        self.placeholder = str(processor.image_token)
        self.tokenizer = _with_template_of(processor)
        self._texts_for = functools.lru_cache(maxsize=2**13)(self._find_texts)

    def texts_for(self, images: Sequence[Image]) -> list[str]:
        """What replaces the placeholder of each image of one row."""
        return self._texts_for(tuple(image.size for image in images))

    def tensors(self, rows: Sequence[Sequence[Any]], input_ids: Any) -> dict[str, Any]:
        """The model's arguments for the pixels of each row, whose tokens are the `input_ids`."""
        made = self._process([list(row) for row in rows if row])
        own_ids = made.pop("input_ids")
        made.pop("attention_mask", None)
        for key in [key for key in made if key.endswith("token_type_ids")]:
            own_types, types = made.pop(key), input_ids.new_zeros(input_ids.shape)
            for token in own_ids[own_types != 0].unique().tolist():
                types.masked_fill_(input_ids == token, int(own_types[own_ids == token].max()))
            if own_types.any():
                made[key] = types
        return {key: _on(input_ids.device, value) for key, value in made.items()}

    def _find_texts(self, sizes: tuple[Size, ...]) -> list[str]:
        """They depend on the sizes alone, so blank images tell."""
        import PIL.Image

        blanks = [PIL.Image.new("RGB", size) for size in sizes]
        made = self._process([blanks], return_text_replacement_offsets=True, **_CHEAPLY)
        places = next(iter(made.pop("text_replacement_offsets", ())), ())
        texts, ids = [place["replacement"] for place in places], made["input_ids"]
        expected = self.tokenizer("".join(texts), add_special_tokens=False, verbose=False)
        by_token = (v for k, v in made.items() if "mask" in k and v.shape[:2] == ids.shape)
        if expected["input_ids"] != ids[0].tolist() or any(mask.ndim > 2 for mask in by_token):
            raise ModelError(
                f"the model's {self._name} does more to a text than put each image's tokens in "
                "its place, which lorapass cannot repeat. Give its batches to lorapass.step"
            )
        return texts

    def _process(self, rows: list[list[Any]], **options: Any) -> dict[str, Any]:
        texts = [self.placeholder * len(row) for row in rows]
        try:
            made = self._processor(
                images=rows, text=texts, padding=len(rows) > 1, add_special_tokens=False,
                return_tensors="pt", **options,
            )  # fmt: skip
        except Exception as error:  # Each processor has errors of its own.
            raise DataError(f"the model's processor refuses an image: {error}") from None
        return dict(made)


@dataclass(frozen=True, slots=True)
class RowImages:
    """The images of one row, if any. `where` names the row in messages."""

    images: tuple[Image, ...] = ()
    format: ImageFormat | None = None
    where: object = None

    @property
    def digest(self) -> bytes:
        return b"".join(image.digest for image in self.images)

    def pixels(self) -> list[Any]:
        try:
            return [image.pixels() for image in self.images]
        except DataError as error:
            raise DataError(f"{self.where}: {error}" if self.where else str(error)) from None


NO_IMAGES = RowImages()


def with_row_images(batch: Mapping[str, Any], rows: Sequence[RowImages]) -> dict[str, Any]:
    """The batch with each row's images, if any row has one."""
    return {**batch, _ROW_IMAGES: list(rows)} if any(row.images for row in rows) else dict(batch)


def row_images_of(batch: Mapping[str, Any]) -> Sequence[RowImages]:
    """Each row's images. Empty for a batch of text alone."""
    return batch.get(_ROW_IMAGES, ())


def without_row_images(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key != _ROW_IMAGES}


def with_image_tensors(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The batch with the processor's tensors in the place of its rows' images."""
    arguments, rows = without_row_images(batch), row_images_of(batch)
    format = next((row.format for row in rows if row.images), None)
    if format is None:
        return arguments
    return arguments | format.tensors([row.pixels() for row in rows], batch["input_ids"])


def is_processor(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "image_processor")


def _with_template_of(processor: Any) -> Any:
    """The processor's tokenizer, writing conversations as the processor does."""
    tokenizer, template = copy.copy(processor.tokenizer), processor.chat_template
    tokenizer.chat_template = template["default"] if isinstance(template, dict) else template
    # Unlike a tokenizer, a processor adds the BOS token that a template leaves out.
    if tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]:
        request = {"role": "user", "content": [{"type": "text", "text": "a"}]}
        if not tokenizer.apply_chat_template([request], tokenize=False).startswith(
            tokenizer.bos_token
        ):
            tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    return tokenizer


def _on(device: Any, value: Any) -> Any:
    return value.to(device) if hasattr(value, "to") else value
