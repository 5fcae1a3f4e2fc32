"""An adapter as plain pairs of factors, `W + B A`, which is all that every runtime agrees on."""

from typing import NamedTuple

import torch
from torch import Tensor

from lorapass.adapters.folders import tokenizer_folder
from lorapass.adapters.keys import entries_of
from lorapass.bind.weight_property import Slots
from lorapass.decide.decisions import SiteDecision
from lorapass.errors import AdapterError
from lorapass.export.merged_source import MergedSource


class Factors(NamedTuple):
    """A site's `a`, `[..., rank, in]`, and `b`, `[..., out, rank]`, with the scale in it."""

    site: SiteDecision
    a: Tensor
    b: Tensor


def factors_of(source: MergedSource) -> list[Factors]:
    """The factors of each adapted site."""
    entries = {entry.path: entry for entry in entries_of(source.decisions)}

    def held(path: str) -> Tensor:
        return entries[path].as_held(source.stored.tensors[entries[path].key]).float()

    adapted = [(site, Slots.of(site.parameter)) for site in source.decisions.sites if site.rank]
    return [Factors(site, held(at.a), held(at.b) * site.site.scale) for site, at in adapted]


def plain_factors(source: MergedSource, runtime: str, instead: str) -> list[Factors]:
    """The factors, if they are the whole adapter. A refusal says what to do `instead`."""
    if beyond := _beyond_factors(source):
        raise AdapterError(
            f"{source.stored.folder} {beyond}, which an adapter for {runtime} cannot: {instead}"
        )
    return factors_of(source)


def _beyond_factors(source: MergedSource) -> str | None:
    stored, decisions, weights = source.stored, source.decisions, source.checkpoint.weights
    if decisions.plan.dora:
        return "rescales its weights (DoRA)"
    if decisions.trained:
        return f"trains {decisions.trained[0]} whole"
    if folder := tokenizer_folder(stored.folder):
        own, base = map(source.checkpoint.pretrained.tokenizer, (folder, None))
        if added := own.get_vocab().items() - base.get_vocab().items():
            return f"adds tokens such as {min(added)[0]!r}"
    # PEFT stores an adapted head's base beside it, changed or not.
    for path, values in stored.frozen_tensors(source.model, decisions).items():
        is_readable = path not in weights.packed_formats and (
            weights.holds(path) or path in decisions.parameters
        )
        if not is_readable or not torch.equal(weights.read(path).to(values), values):
            return f"replaces {path}"
    return None
