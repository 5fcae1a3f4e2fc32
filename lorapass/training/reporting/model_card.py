"""The adapter's README.md, in the Hugging Face Hub's format."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lorapass.config.plan import Plan
from lorapass.notices import notice
from lorapass.training.run_folder import (
    METRICS_FILE,
    PLAN_FILE,
    PLOT_FILE,
    SETTINGS_FILE,
    evaluation_name,
)
from lorapass.utils.files import replace_file

CARD_FILE = "README.md"
FORMAT_VERSION = 1

_MAX_CARD_BYTES = 2**20
_SIGNED_CARD = re.compile(rb"(.*)<!-- lorapass model card \d+, sha256 (\w+) -->\n", re.DOTALL)

# The user's text goes only into code blocks, quoted on one line, where Markdown is not read.
_TEMPLATE = """\
---
{base_model}library_name: peft
pipeline_tag: text-generation
tags: [lora, lorapass]
---

# LoRA adapter

Trained with lorapass {version} for {steps}.

```
base model: {model!r}
{start}data:       {data!r}
targets:    {targets!r}
```

## Use

```python
{usage}
```

`lorapass generate --model MODEL --adapter FOLDER PROMPT` answers from the command line.

## Training

![The loss at each step]({plot})

| | |
|---|---|
{table}

`{plan}` and `{settings}` hold every setting, and `{metrics}` every step.

"""


def write_model_card(
    folder: Path,
    plan: Plan,
    record: Mapping[str, Any],
    history: Sequence[Mapping[str, float]],
    usage: str,
) -> None:
    """Write README.md, unless someone else has written or edited it. `usage` is code."""
    path = folder / CARD_FILE
    if os.path.lexists(path) and not _is_ours(path):
        notice(f"{path} was written or edited by someone else, so no model card replaces it")
        return
    card = _card(plan, record, history, usage).encode()
    signature = f"<!-- lorapass model card {FORMAT_VERSION}, sha256 {_checksum(card)} -->\n"
    replace_file(path, card + signature.encode())


def _card(
    plan: Plan, record: Mapping[str, Any], history: Sequence[Mapping[str, float]], usage: str
) -> str:
    model, planned = record["model"], record["steps"]
    # The Hub refuses a card whose base is not one of its models.
    is_on_hub = record["model_revision"] is not None
    done = f"{len(history):,}" + f" of {planned:,}" * (len(history) < planned)
    return _TEMPLATE.format(
        base_model=f"base_model: {json.dumps(model)}\n" if is_on_hub else "",
        version=record["lorapass_version"],
        steps=f"{done} step{'s' * (planned > 1)}",
        model=model,
        start=f"started at: {record['adapter']!r}\n" if record["adapter"] else "",
        data=record["data"],
        usage=usage,
        targets=plan.targets if isinstance(plan.targets, str) else list(plan.targets),
        table="\n".join(f"| {name} | {value} |" for name, value in _facts(plan, record, history)),
        plot=PLOT_FILE,
        plan=PLAN_FILE,
        settings=SETTINGS_FILE,
        metrics=METRICS_FILE,
    )


def _facts(
    plan: Plan, record: Mapping[str, Any], history: Sequence[Mapping[str, float]]
) -> list[tuple[str, str]]:
    length = f", of at most {record['max_length']:,} tokens" if record["max_length"] else ""
    facts = [
        ("Rank, alpha, dropout", f"{plan.rank}, {plan.alpha:g}, {plan.dropout:g}"),
        ("Quantization of the base", plan.quant),
        ("Rows", f"{record['rows']:,}{length}"),
        ("Batch size", f"{record['batch_size']:,}"),
        ("Learning rate", f"{record['lr']:g}, {record['lr_schedule']}"),
        ("Loss at the first step", f"{history[0]['loss']:.4f}"),
        ("Loss at the last step", f"{history[-1]['loss']:.4f}"),
    ]
    for line in [line for line in history if "eval_loss" in line][-1:]:
        name = f"{evaluation_name(record).capitalize()} after step {line['step']:,}"
        facts.append((name, f"{line['eval_loss']:.4f}"))
    return facts


def _is_ours(path: Path) -> bool:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _MAX_CARD_BYTES:
        return False
    signed = _SIGNED_CARD.fullmatch(path.read_bytes())
    return signed is not None and signed[2].decode() == _checksum(signed[1])


def _checksum(card: bytes) -> str:
    return hashlib.sha256(card).hexdigest()
