"""The tensors that a transformed model's plan does not train, whole, whichever ranks hold them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorapass.bind.bind import owner_of, rebind_values
from lorapass.bind.origin import origin_of, plain_tensors
from lorapass.bind.weight_property import stored_weight
from lorapass.decide.decisions import Decisions
from lorapass.decide.match_targets import matches
from lorapass.distributed.agreement import from_everyone
from lorapass.execution.compiled_model import CompiledModel
from lorapass.notices import notice
from lorapass.runtime.eager.decoding import decoded_base
from lorapass.runtime.ops.linear.site import Site
from lorapass.utils.wrapped_models import is_within


def whole_frozen(compiled: CompiledModel, path: str) -> Tensor:
    """A frozen tensor, whole, decoded and without any adapter. A collective call."""
    decisions, stages = compiled.decisions, compiled.mesh.pp
    parameter = decisions.parameters[path]
    holders = decisions.pipeline.holders.get(parameter.shared_as)
    values = stored_weight(*owner_of(compiled.model, path))
    if holders is not None and holders[0] not in decisions.own_stages:
        values = torch.zeros(parameter.shape, device=compiled.device)
    elif site := _bound_sites(decisions).get(path):
        values = decoded_base(site, values)
        values = values.mT if site.transposed else values
    return values if holders is None or stages is None else stages.all_reduce(values.float())


def frozen_shapes(model: nn.Module, decisions: Decisions) -> dict[str, tuple[int, ...]]:
    """The shapes of the whole frozen tensors, by path. The model may be bound or not."""
    shapes = {path: each.shape for path, each in decisions.parameters.items()}
    held, bound = plain_tensors(model, decisions), _bound_sites(decisions)
    shapes |= {path: tuple(tensor.shape) for path, tensor in held.items() if path not in bound}
    return {path: shape for path, shape in shapes.items() if path not in decisions.trained}


def carried_tensors(compiled: CompiledModel, modules: Iterable[str] = ()) -> dict[str, Tensor]:
    """Copies of the frozen tensors that the base cannot restore, by path. A collective call.

    So are all in the `modules` and in the plan's trained modules, since PEFT asks for those.
    """
    model, decisions, origin = compiled.model, compiled.decisions, origin_of(compiled.model)
    held, shapes = plain_tensors(model, decisions), frozen_shapes(model, decisions)
    names = decisions.plan.train_modules
    modules = [*modules, *(path for path, _ in model.named_modules() if matches(names, path))]
    changed = {path for path, tensor in held.items() if origin.has_changed(path, tensor)}
    paths = changed | (origin.foreign & shapes.keys())
    paths |= {path for path in shapes if any(is_within(path, module) for module in modules)}
    divided = {*_bound_sites(decisions)}
    divided |= {
        p for p, e in decisions.parameters.items() if e.shared_as in decisions.pipeline.holders
    }
    # Every stage has all buffers and vectors, but only the one that runs them changes them.
    own = {
        path: held[path].detach().to("cpu", copy=True) for path in (paths - divided) & held.keys()
    }
    everyone = _from_each_rank(decisions, (paths & divided, changed, own))
    carried: dict[str, Tensor] = {}
    for _, moved, theirs in reversed(everyone):
        carried |= {path: t for path, t in theirs.items() if path in moved or path not in carried}
    for path in sorted(set().union(*(theirs for theirs, _, _ in everyone))):
        dtype = stored_weight(*owner_of(model, path)).dtype
        values = origin.originals.get(path)
        if values is None:
            values = whole_frozen(compiled, path).detach()
            values = values.to(dtype) if dtype.is_floating_point else values
        carried[path] = values.to("cpu", copy=True)
    return {path: carried[path].contiguous() for path in sorted(carried)}


def base_samples(compiled: CompiledModel, carried: Iterable[str]) -> dict[str, str]:
    """A sample of each parameter that an adapter leaves to its base. A collective call."""
    decisions = compiled.decisions
    everyone = _from_each_rank(decisions, origin_of(compiled.model).samples)
    own = {*carried, *decisions.trained}
    return {path: text for samples in everyone for path, text in samples.items() if path not in own}


@torch.no_grad()
def replace_frozen(compiled: CompiledModel, tensors: Mapping[str, Tensor]) -> None:
    """Give this rank's frozen tensors an adapter's values. They are saved from now on."""
    model, decisions, origin = compiled.model, compiled.decisions, origin_of(compiled.model)
    held, bound = plain_tensors(model, decisions), _bound_sites(decisions)
    replaced = []
    for path, values in tensors.items():
        if path in bound:
            is_new = rebind_values(model, decisions, path, values)
            if bound[path].format.is_quantized:
                origin.originals[path] = values.to("cpu", copy=True)
        elif is_new := path in held and not torch.equal(held[path], values.to(held[path])):
            held[path].copy_(values)
        replaced += [path] if is_new else []
        origin.foreign.add(path)
    if replaced:
        more = f" and {len(replaced) - 1} more" if len(replaced) > 1 else ""
        notice(f"the adapter has values of its own for the frozen {replaced[0]}{more}")


def _bound_sites(decisions: Decisions) -> dict[str, Site]:
    decided = (*decisions.sites, *decisions.tables)
    return {each.parameter: each.site for each in decided if each.changes_layer}


def _from_each_rank(decisions: Decisions, value: Any) -> list[Any]:
    return from_everyone(value) if decisions.plan.world_size > 1 else [value]
