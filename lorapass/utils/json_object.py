"""Read a file that holds one JSON object, such as a config."""

import json
from pathlib import Path
from typing import Any

from lorapass.errors import LorapassError


def read_object(path: Path, refusal: type[LorapassError], max_bytes: int = -1) -> dict[str, Any]:
    """The JSON object in a file's first `max_bytes`. A failure is raised as `refusal`."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(max_bytes))
    except OSError as error:
        raise refusal(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise refusal(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content
