"""Finds and checks the image that a value in a row stands for. Nothing is ever fetched."""

import base64
import binascii
import dataclasses
import functools
import mmap
import os
import re
import stat
import tempfile
import urllib.parse
import urllib.request
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

from lorapass.chat.images import Image, Size, decoded, digest_of
from lorapass.data.values import BASE64_IMAGE, MAX_IMAGE_BYTES, json_type, listed
from lorapass.errors import DataError
from lorapass.utils.text import one_line

# The keys under which an object holds its image. Bytes come first: beside them, a path is a name.
SOURCE_KEYS = ("bytes", "data", "base64", "image", "image_url", "source", "url", "path")
_EMBEDDED = "(embedded)"
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)

# Of each image that has been decoded once, by its digest: a file is read more than once.
_sizes: dict[bytes, Size] = {}


def find_image(source: Any, folder: Path | None) -> Image:
    """The image of a path, of bytes, of base64, or of an object with one of these.

    A path begins at `folder`. A dataset on the hub has none, and may name no file of this machine.
    """
    if isinstance(source, dict):
        if (key := next((key for key in SOURCE_KEYS if source.get(key)), None)) is None:
            raise DataError(f"an image has neither bytes nor a path, only {listed(source)}")
        return find_image(source[key], folder)
    if isinstance(source, bytes):
        return _checked(lambda: source, _EMBEDDED)
    if not isinstance(source, str):
        raise DataError(f"an image must be a path or bytes, but it is {json_type(source)}")
    source = source.strip()
    if source[:5].lower() == "data:" or BASE64_IMAGE.match(source):
        return find_image(_from_base64(source), folder)
    if source.startswith("file:///"):
        source = urllib.request.url2pathname(urllib.parse.urlsplit(source).path)
    elif _URL.match(source):
        raise DataError(
            f"the image {source.partition('?')[0][:100]!r} is a URL, and none is ever fetched. "
            "Download it and give its path, or embed it as a data: URI"
        )
    if folder is None:
        raise DataError(
            f"the image {source[:100]!r} is a path, which a dataset on the hub may not name. Give "
            "the folder of `hf download NAME --repo-type dataset --local-dir DIR`"
        )
    return _image_at(_path_of(source, folder))


def _path_of(text: str, folder: Path) -> Path:
    """The file of a path, also of one that was written on Windows."""
    path = folder / os.path.expanduser(text)  # noqa: PTH111 (Path's raises on an unknown user)
    # Windows would connect to a host that a path names.
    if path.drive.startswith("\\\\") and path.drive != folder.absolute().drive:
        raise DataError(f"the image {text[:100]!r} is on another host, and none is ever fetched")
    return path if os.path.lexists(path) else Path(str(path).replace("\\", "/"))


def _image_at(path: Path) -> Image:
    name = str(path)[:300]
    return _checked(functools.partial(_read_file, path.absolute(), name), name)


class ImageSpool:
    """Keeps embedded images in a temporary file without a name, and not in memory."""

    def __init__(self) -> None:
        self._kept: dict[bytes, Image] = {}

    def keep(self, images: Iterable[Image]) -> tuple[Image, ...]:
        return tuple(self._keep(each) if each.name == _EMBEDDED else each for each in images)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def _keep(self, image: Image) -> Image:
        if image.digest not in self._kept:
            start = self._file.tell()
            self._file.write(image.read())
            self._file.flush()
            read = functools.partial(_read_part, self._file, start, self._file.tell())
            self._kept[image.digest] = dataclasses.replace(image, read=read)
        return self._kept[image.digest]


def _read_part(file: IO[bytes], start: int, end: int) -> bytes:
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[start:end]


def _read_file(path: Path, name: str) -> bytes:
    try:
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode):
            raise DataError(f"the image {name!r} is not a file")
        if facts.st_size > MAX_IMAGE_BYTES:
            raise DataError(f"the image {name!r} is above the limit of {MAX_IMAGE_BYTES >> 20} MiB")
        return path.read_bytes()
    except DataError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"cannot read the image {name!r}: {cause}") from None


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()), validate=True)
    except (binascii.Error, ValueError):
        raise DataError("an embedded image is not valid base64") from None


def _checked(read: Callable[[], bytes], name: str) -> Image:
    import PIL.Image

    content = read()
    if (digest := digest_of(content)) not in _sizes:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", PIL.Image.DecompressionBombWarning)
                _sizes[digest] = decoded(content).size
        except PIL.UnidentifiedImageError:
            raise DataError(
                f"the image {name!r} is damaged, or in no format such as PNG, JPEG or WebP"
            ) from None
        except Exception as error:  # Each decoder has errors of its own.
            raise DataError(f"the image {name!r} cannot be decoded: {one_line(error)}") from None
    return Image(digest, _sizes[digest], name, read)
