"""Plans as TOML files."""

import dataclasses
import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lorapass.config.plan import Plan, check_setting_names
from lorapass.conventions import ADAPTER_CONFIG_FILE
from lorapass.errors import PlanError

FORMAT_VERSION = 1
MAX_BYTES = 32_000  # The TOML parser takes quadratic time on a long dotted key.
_TOO_DEEP = "nested too deeply for a plan, which is a flat list of keys"


def plan_to_toml(plan: Plan) -> str:
    """The plan as TOML, with every setting, so that a later change of defaults cannot alter it."""
    import tomli_w  # Only writing needs it, so the rest runs from a bare source tree.

    return tomli_w.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(plan)})


def read_plan(path: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Plan:
    """The plan in a file, or the default one, with the command line's `overrides` on top."""
    overrides = overrides or {}
    settings = {} if path is None else _read_settings(Path(path))
    try:
        return Plan(**{**settings, **overrides})
    except RecursionError:  # from showing a value such as `rank.a.a.a... = 1`
        raise PlanError(f"{path}: {_TOO_DEEP}") from None
    except PlanError as error:
        culprit = str(error).partition("=")[0]
        if culprit in overrides:
            raise PlanError(f"--{culprit.replace('_', '-')}: {error}") from None
        if path is not None:
            raise PlanError(f"{path}: {error}") from None
        raise


def _read_settings(path: Path) -> dict[str, Any]:
    if (path / ADAPTER_CONFIG_FILE).is_file() or path.name == ADAPTER_CONFIG_FILE:
        return dataclasses.asdict(Plan.from_peft(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PlanError(f"cannot read the plan file {path}: {error.strerror}") from None
    try:
        settings = _parse(content)
        _check_version(settings.pop("format_version", FORMAT_VERSION))
        check_setting_names(settings)
    except PlanError as error:
        raise PlanError(f"{path}: {error}") from None
    return settings


def _parse(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_BYTES:
        raise PlanError(f"a plan file holds at most {MAX_BYTES:,} bytes")
    try:
        return tomllib.loads(content.decode(json.detect_encoding(content)))
    except RecursionError:
        raise PlanError(_TOO_DEEP) from None
    except ValueError as error:
        raise PlanError(f"not valid TOML: {error}") from None


def _check_version(version: Any) -> None:
    if type(version) is not int or version < 1:
        raise PlanError(f"format_version={version!r} is invalid: it must be a whole number from 1")
    if version > FORMAT_VERSION:
        raise PlanError(
            f"format_version={version} comes from a newer lorapass; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade lorapass."
        )
