"""Tell the keys of a batch that a model takes from those that are only for a loss."""

import functools
import inspect
from typing import Any

from torch import nn

from lorapass.chat.images import row_images_of, with_row_images
from lorapass.decide.decisions import Decisions
from lorapass.microbatching.microbatches import SHIFTED_LABELS, Batch

# transformers' models read these from `**kwargs`.
_UNNAMED = frozenset((
    "cu_seq_lens_k", "cu_seq_lens_q", "is_causal", "max_length_k", "max_length_q",
    "output_router_logits", "position_ids", "seq_idx",
))  # fmt: skip


def model_arguments(model: nn.Module, decisions: Decisions, batch: Batch) -> Batch:
    """What its `forward` names. With `**kwargs`, also what the transformers models in it do."""
    outer: type = model.__class__
    names, takes_more = _parameters_of(outer)
    names |= {SHIFTED_LABELS, *(decisions.example or ())}
    if takes_more:
        inner: set[type] = {type(each) for each in model.modules() if hasattr(each, "config_class")}
        names = names.union(_UNNAMED, *(_parameters_of(kind)[0] for kind in inner))
    named = {key: value for key, value in batch.items() if key in names}
    return with_row_images(named, row_images_of(batch))


@functools.cache
def _parameters_of(kind: Any) -> tuple[frozenset[str], bool]:
    parameters = inspect.signature(kind.forward).parameters
    return frozenset(parameters), any(p.kind is p.VAR_KEYWORD for p in parameters.values())
