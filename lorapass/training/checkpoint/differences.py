"""Compares a run with the one that it resumes, and with its other ranks."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lorapass.config.plan import Plan
from lorapass.data.options import flag_of
from lorapass.errors import RunError
from lorapass.notices import notice
from lorapass.training.checkpoint.checkpoints import Checkpoint

Settings = Mapping[str, Any]

# These say where something is, or follow from other settings. Fingerprints stand for the contents.
_NEVER_COMPARED = {
    *("model", "revision", "model_revision", "adapter", "data", "eval_data", "epochs"),
    "sample_prompts",
    *("rows", "truncated_rows", "skipped_rows", "reads_images"),
}
# A resumed run refuses a change in any setting that the three sets below do not name.
_FREE = {
    *("lorapass_version", "eval_data_fingerprint", "eval_split", "eval_every", "tensorboard"),
    *("template_date", "eval_is_training_data", "allow_other_base", "log_to", "sample_tokens"),
    *("save_every", "keep_checkpoints", "overwrite", "resume", "retune", "device"),
}
_NOTICED = {
    *("steps", "recompute", "adapter_fingerprint", "reward", "keep_best", "patience"),
    *("tp", "sp", "mc2", "pp", "microbatches", "schedule", "cuts", "dp"),
}
_RETUNED = {
    *("lr", "loraplus_ratio", "lr_schedule", "warmup", "weight_decay", "max_grad_norm"),
    *("dropout", "precision", "int8_backward"),
    *("beta", "desirable_weight", "undesirable_weight", "generations", "temperature"),
    "max_new_tokens",
}
_UNDO = "Undo that, or choose another --out."


def settings_of(plan: Plan, record: Settings) -> dict[str, Any]:
    """Everything that is compared, as a checkpoint stores it."""
    return {**record, **json.loads(json.dumps(dataclasses.asdict(plan)))}


def is_from_first_release(checkpoint: Checkpoint) -> bool:
    """Whether version 0.1 wrote it, which recorded no date and rendered some rows otherwise."""
    return "template_date" not in checkpoint.state["settings"]


def check_resumable(checkpoint: Checkpoint, now: Settings) -> None:
    """Refuse settings that differ from the checkpoint's, and tell of the differences allowed."""
    before = {"objective": "sft"} | checkpoint.state["settings"]
    # The best evaluation so far cannot be compared with one on other rows.
    compares = checkpoint.state.get("best") and (now["keep_best"] or now["patience"])
    free = _FREE - {"eval_data_fingerprint"} if compares else _FREE
    changed = [name for name in _changed(before, now) if name not in free]
    for cause in ("objective", "eval_fraction", "image_settings"):
        if cause in changed:
            changed = [cause]  # Other settings or the tokens differ with it.
    retuned = _RETUNED | {"data_fingerprint"} if is_from_first_release(checkpoint) else _RETUNED
    allowed = _NOTICED | retuned if now["retune"] else _NOTICED
    if refused := [name for name in changed if name not in allowed]:
        reasons = _listed(refused, now, before, "in the checkpoint")
        advice = _advice(refused, now) if retuned.issuperset(refused) else _UNDO
        raise RunError(f"cannot resume from {checkpoint.path}: {reasons}. {advice}")
    if now["steps"] < checkpoint.step:
        raise RunError(
            f"cannot resume from {checkpoint.path}: it is past the run's last step, "
            f"{now['steps']}. Raise --steps or --epochs."
        )
    if changed:
        notice(f"resuming with changes: {_listed(changed, now, before, 'in the checkpoint')}")


def _advice(retunable: Sequence[str], now: Settings) -> str:
    if "data_fingerprint" not in retunable:
        return "Undo that, or pass --retune if it is meant."
    advice = (
        "If the data is unchanged, this version of lorapass renders it otherwise than the one that "
        "began the run: pass --retune to go on with the rows as `lorapass preview` shows them."
    )
    date = " The chat template prints the date: --template-date gives the day that the run began."
    return advice + date if now["template_date"] else advice


def report_new_choices(before: Settings, now: Settings) -> None:
    """Say which "auto" settings now come to something else."""
    for name in _changed(before, now):
        notice(
            f"{name} now resolves to {now[name]}, but to {before[name]} in the checkpoint, so "
            "results may differ by rounding"
        )


def check_ranks_agree(settings_by_rank: Sequence[Settings]) -> None:
    """Refuse a run whose ranks were given different settings or data."""
    first = settings_by_rank[0]
    for rank, own in enumerate(settings_by_rank):
        if changed := _changed(first, own):
            reasons = _listed(changed, own, first, "on rank 0")
            raise RunError(f"rank {rank} was given another run: {reasons}")


def _changed(before: Settings, now: Settings) -> list[str]:
    """The settings that both have, with different values. Layouts and versions add their own."""
    shared = [name for name in now if name in before and name not in _NEVER_COMPARED]
    return [name for name in shared if before[name] != now[name]]


def _listed(names: Iterable[str], now: Settings, other: Settings, where: str) -> str:
    return "; ".join(_difference(name, now, other, where) for name in names)


def _difference(name: str, now: Settings, other: Settings, where: str) -> str:
    setting = name.removesuffix("_fingerprint")
    flag = flag_of(setting)
    if name == "model_fingerprint":
        return f"{flag} {now['model']} has other weights or config than {other['model']} {where}"
    if name == "data_fingerprint":
        content = "tokens or images" if now.get("reads_images") else "tokens"
        return (
            f"{flag} {now['data']} ({now['rows']:,} rows) gives other {content} than "
            f"{other['data']} ({other['rows']:,} rows) {where}"
        )
    if name == "adapter_fingerprint":
        return f"{flag} is {now[setting] or 'not set'}, but the run began otherwise {where}"
    if name == "eval_data_fingerprint":
        return f"the rows to evaluate on give other tokens than those {where}"
    return f"{flag} is {_shown(now[name])}, but {_shown(other[name])} {where}"


def _shown(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)
