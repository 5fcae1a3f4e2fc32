"""Whether the images of a batch let it be divided by rows."""

from typing import Any

from torch import Tensor, nn

from lorapass.capture.towers import tower_paths
from lorapass.chat.images import row_images_of
from lorapass.decide.decisions import Decisions
from lorapass.distributed.agreement import from_everyone
from lorapass.microbatching.microbatches import Batch
from lorapass.utils.wrapped_models import is_within


def image_fallback_reason(model: Any, decisions: Decisions, batch: Batch) -> str | None:
    """Why the batch's images keep it whole, if they do. A dry run of its text cannot tell.

    Under a pipeline it is a collective call, since only some stages hold a tower.
    """
    has_pixels = isinstance(batch.get("pixel_values"), Tensor) and "input_ids" in batch
    if not has_pixels and not row_images_of(batch):
        return None
    reason = _reason(model, decisions, batch, has_pixels)
    return next(filter(None, from_everyone(reason)), None) if decisions.plan.pp > 1 else reason


def _reason(model: Any, decisions: Decisions, batch: Batch, has_pixels: bool) -> str | None:
    if not (towers := tower_paths(model)):
        return None
    if has_pixels and not _has_pixels_by_row(model, batch):
        return "its pixel_values do not tell which of its rows each image belongs to"
    for path in towers:
        modules = [each for each in model.get_submodule(path).modules() if each.training]
        if any(getattr(each, "running_mean", None) is not None for each in modules):
            return f"a batch norm in {path} mixes its images"
        is_adapted = any(site.rank and is_within(site.name, path) for site in decisions.sites)
        if is_adapted and decisions.plan.dropout and modules and row_images_of(batch):
            return f"parts would change the dropout masks of {path}"
    return None


def _has_pixels_by_row(model: nn.Module, batch: Batch) -> bool:
    """With as many entries as rows, and an image in each row, no row has another's."""
    ids, token = batch["input_ids"], getattr(model.config, "image_token_id", None)
    if len(batch["pixel_values"]) != len(ids):
        return False
    return token is None or bool((ids == token).any(1).all())
