"""samples.jsonl: a line with `step`, `prompt` and `answer` for each prompt at each evaluation."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

SAMPLES_FILE = "samples.jsonl"

Sample = Mapping[str, Any]


def samples_file(samples: Sequence[Sample]) -> bytes:
    # As ASCII, so that no character of an answer can steer a terminal or end the line.
    return "".join(json.dumps(sample) + "\n" for sample in samples).encode()


def read_samples(folder: Path) -> list[Sample] | None:
    """The samples in a folder. None if it has a file of that name which no run has written."""
    path = folder / SAMPLES_FILE
    if not path.exists():
        return []
    try:
        with path.open("rb") as file:
            lines = (json.loads(line) for line in file)
            return [_sample(**line) for line in lines]
    except (OSError, ValueError, TypeError, OverflowError, RecursionError):
        return None


def _sample(step: int, prompt: str, answer: str) -> Sample:
    return {"step": int(step), "prompt": prompt, "answer": answer}
