"""Which Unicode encoding a text file is in."""

import codecs
import re

LONE_SURROGATE = re.compile("[\ud800-\udfff]")

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def encoding_of(head: bytes) -> str:
    """The codec for a file that begins with `head`, and whose first character is ASCII."""
    for mark, encoding in _ENCODING_BY_MARK.items():
        if head.startswith(mark):
            return encoding
    if len(head) >= 2 and head[:2].count(0) == 1:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"
