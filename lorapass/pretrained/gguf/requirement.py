"""The version of transformers that has the tables of GGUF's configs and tokenizers."""

import transformers

from lorapass.errors import ModelError

_OLDEST = (5, 27)


def has_gguf_tables() -> bool:
    return tuple(map(int, transformers.__version__.split(".")[:2])) >= _OLDEST


def require_transformers(purpose: str) -> None:
    """Refuse an older one. Call this before importing a module that uses those tables."""
    if not has_gguf_tables():
        oldest = ".".join(map(str, _OLDEST))
        raise ModelError(
            f"{purpose} needs transformers {oldest} or later, and this is "
            f"{transformers.__version__}: pip install 'transformers>={oldest}'"
        )
