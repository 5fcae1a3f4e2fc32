"""Turn a plan and a model into decisions, without touching a weight."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import fx, nn

from lorapass.capture.dry_run import DryRunError, dry_run
from lorapass.capture.example_inputs import Example, guess_examples, named_example
from lorapass.capture.kernel_hooks.rerouting import hooks_left_alone
from lorapass.capture.labels import find_labelling
from lorapass.capture.transformers_calls import training_defaults
from lorapass.config.plan import ALL_LINEAR, Patterns, Plan
from lorapass.decide.checkpoint_names import plan_in_model
from lorapass.decide.decisions import Decisions, Parameter, Pipeline, SiteDecision, measures_int8
from lorapass.decide.find_linears import (
    ROUTER,
    Linear,
    dry_run_submodules,
    find_linears,
    loose_references,
)
from lorapass.decide.match_targets import (
    check_target_parameters,
    check_targets,
    fused_parts,
    matches,
    matches_all,
    matches_stack,
)
from lorapass.decide.merge_marks import plan_for_merged
from lorapass.decide.peft_limits import counting_calls, peft_limits, without_unapplied
from lorapass.decide.pipeline_parallel import decide_stages
from lorapass.decide.tensor_parallel import decide_shards
from lorapass.decide.train_modules import separate_trained
from lorapass.distributed.coordinate import MeshCoordinate
from lorapass.errors import ModelError, PlanError
from lorapass.notices import notice
from lorapass.passes.analysis.weight_usage import parameter_usage
from lorapass.passes.ir.program import Skip
from lorapass.peft_format.lora_config import QUANTIZATION
from lorapass.runtime.core.tensor_type import FLOAT_DTYPES
from lorapass.runtime.ops.linear.site import Site
from lorapass.runtime.quant.format import WeightFormat
from lorapass.runtime.quant.registry import weight_format

_KEPT_EXPERTS = "keep_experts=True leaves these experts whole, unquantized and without adapters"
_NO_DORA = "DoRA is not defined for stacked experts, here or in PEFT"


def decide(
    weightless: nn.Module,
    plan: Plan,
    given: Example | None = None,
    coordinate: MeshCoordinate | None = None,
    packed: Mapping[str, WeightFormat] | None = None,
) -> Decisions:
    """Decide for the model that `weightless` is a weightless copy of, and by default for rank 0.

    `packed` has the formats of the weights that are quantized already. Then no other is, but
    for the stacked experts that bitsandbytes has passed over.
    """
    example: Mapping[str, Any] | None = None if given is None else named_example(weightless, given)
    plan = plan_in_model(weightless, plan)
    trained = separate_trained(weightless, plan.train_modules)
    plan = _plan_for_packed(plan, packed, trained) if packed else plan_for_merged(weightless, plan)
    packed = {path: each for path, each in (packed or {}).items() if path not in trained}
    skipped, coordinate, recorded = [], coordinate or MeshCoordinate(), None
    try:
        examples = guess_examples(weightless) if example is None else [example]
        with counting_calls(weightless) as calls:
            recorded = dry_run(
                weightless, ({**training_defaults(weightless, e), **e} for e in examples)
            )
    except DryRunError as error:
        if example is not None:
            raise ModelError(f"the model does not run on the given example: {error}") from None
        if plan.tp > 1 or plan.pp > 1:
            raise ModelError(
                f"tp and pp need the model's graph, but no guessed input runs ({error}): "
                "pass example="
            ) from None
        usages = dry_run_submodules(weightless)
        reason = f"no guessed input runs ({error}), so linears are known by class; pass example="
        skipped.append(Skip("model", "survey", reason))
    else:
        usages, example = parameter_usage(recorded.program), recorded.example

    skipped += hooks_left_alone(weightless)
    linears = find_linears(weightless, usages)
    stacks = {linear.shared_as for linear in linears if linear.experts and plan.keep_experts}
    stacks -= packed.keys()
    skipped += (Skip(name, "decide", _KEPT_EXPERTS) for name in sorted(stacks))
    others = list(_other_matrices(weightless, linears))
    linears = [linear for linear in linears if linear.shared_as not in stacks]
    _check(weightless, plan, linears)
    kept = {linear.shared_as: linear.reason_to_keep for linear in linears if linear.reason_to_keep}
    kept |= dict.fromkeys(trained, "it is trained whole")
    linears = [
        dataclasses.replace(e, reason_to_keep=kept.get(e.shared_as))
        if e.parameter in trained
        else e
        for e in linears
    ]
    fallback_reasons = peft_limits(
        weightless, linears, recorded.program if recorded else None, calls
    )
    sites = tuple(
        dataclasses.replace(
            _decide_site(
                weightless, each, plan, each.shared_as in kept, each.parameter in trained, packed
            ),
            peft_limit=fallback_reasons.get(each.name),
        )
        for each in linears
    )
    sites, left = without_unapplied(weightless, plan, sites)
    skipped += left
    if not any(site.rank for site in sites):
        raise ModelError(
            f"targets={plan.targets!r} leaves nothing to adapt: the model's only linears are "
            f"{', '.join(linear.name for linear in linears)}; name them in targets"
        )
    for linear, site in zip(linears, sites, strict=True):
        if linear.experts and plan.dora and plan.targets == ALL_LINEAR and not plan.keep_experts:
            skipped.append(Skip(linear.name, "adapt", f"it gets no adapter: {_NO_DORA}"))
        if site.site.format.is_quantized:
            continue
        if linear.shared_as in kept:
            reason = kept[linear.shared_as]
            what = "unquantized" if site.rank else "unquantized and without an adapter"
            skipped.append(Skip(linear.name, "decide", f"{reason}, so it stays {what}"))
        elif packed:
            skipped.append(Skip(linear.name, "decide", "the checkpoint leaves it unquantized"))
    skipped += (skip for skip in others if skip.name not in trained)
    for path, name in loose_references(weightless, linears):
        reason = f"it holds the weight of {name}, and keeps it as loaded, with no adapter"
        skipped.append(Skip(path, "decide", reason))
    tables = tuple(_packed_tables(weightless, packed))
    pipeline = Pipeline()
    if recorded is not None and plan.pp > 1:
        pipeline, left = decide_stages(weightless, recorded.program, sites, trained, plan)
        skipped += left
    if recorded is not None and plan.tp > 1:
        tp_group = coordinate.tp_group(plan)
        frozen = {path: usage for path, usage in usages.items() if path not in trained}
        sites, tables, left = decide_shards(
            weightless, recorded.program, frozen, linears, sites, tables, tp_group
        )
        skipped += left
    elif plan.sp:
        skipped.append(Skip("sp", "decide", "with tp=1 there are no ranks to split tokens among"))
    if plan.dropout and plan.dp * plan.microbatches > 1:
        reason = "parts would change its dropout masks, so a training batch runs whole"
        skipped += (Skip(s.name, "dropout", reason) for s in sites if s.rank and s.site.experts)
    needs_labels = plan.divides_batches or measures_int8(plan, sites)
    labelling = find_labelling(weightless, example) if needs_labels else None
    return Decisions(
        plan, coordinate, sites, tables, pipeline, tuple(skipped), example, labelling,
        _parameters(weightless), trained,
    )  # fmt: skip


def _parameters(weightless: nn.Module) -> dict[str, Parameter]:
    first_path = {id(parameter): path for path, parameter in weightless.named_parameters()}
    # A module that the model holds twice is listed once.
    return {
        path: Parameter(first_path[id(parameter)], tuple(parameter.shape), parameter.dtype)
        for prefix, module in weightless.named_modules()
        for path, parameter in module.named_parameters(prefix, False, remove_duplicate=False)
    }


def _packed_tables(
    weightless: nn.Module, packed: Mapping[str, WeightFormat]
) -> Iterator[SiteDecision]:
    parameters = _parameters(weightless)
    for path, module in weightless.named_modules():
        if isinstance(module, nn.Embedding) and (weight := f"{path}.weight") in packed:
            yield SiteDecision(path, weight, parameters[weight].shared_as, Site(packed[weight]), 0)


def _plan_for_packed(
    plan: Plan, packed: Mapping[str, WeightFormat], trained: Sequence[str]
) -> Plan:
    format = next(iter(packed.values()))
    if not format.can_encode:
        if plan.quant not in (Plan.quant, "none"):
            notice(
                f"the model is quantized already: that is kept, and quant={plan.quant!r} is not "
                "used. Load an unquantized model to choose it"
            )
        return dataclasses.replace(plan, quant="none")
    if both := [path for path in trained if path in packed]:
        raise PlanError(f"train_modules: {both[0]} is quantized already, and cannot be trained")
    fixed = {name: getattr(format, name) for name in QUANTIZATION}
    if changed := [
        f"{key}={value!r}" for key, value in fixed.items() if getattr(plan, key) != value
    ]:
        notice(
            f"the model is quantized already, with {', '.join(changed)}: that is kept, and the "
            "plan's values are not used. Load an unquantized model to choose them"
        )
    return dataclasses.replace(plan, **fixed)


def _check(weightless: nn.Module, plan: Plan, linears: list[Linear]) -> None:
    if isinstance(weightless, fx.GraphModule) and not list(weightless.parameters()):
        raise ModelError(
            "the graph has no weights to adapt: of a program from torch.export, pass .module(), "
            "since .graph_module takes its weights as inputs"
        )
    if not linears:
        raise ModelError(f"{type(weightless).__name__} has no linear layer to adapt")
    for linear in linears:
        if (dtype := weightless.get_parameter(linear.shared_as).dtype) not in FLOAT_DTYPES:
            raise ModelError(f"{linear.parameter} is {dtype}; weights must be fp32, bf16 or fp16")
    known = [plan.name_for_patterns(linear.name) for linear in linears]
    for setting in ("rank_pattern", "alpha_pattern"):
        for key in getattr(plan, setting):
            if not any(Patterns({key: True}).value_for(name, False) for name in known):
                notice(f"{setting}: {key!r} matches the end of no linear's name, and has no effect")
    check_target_parameters(plan.target_parameters, [linear.parameter for linear in linears])
    if plan.targets != ALL_LINEAR:
        names = [linear.name for linear in linears]
        modules = {name: type(module).__name__ for name, module in weightless.named_modules()}
        others = {name: modules[name] for name in modules.keys() - set(names)}
        for parts in (fused_parts(linear.name) for linear in linears if linear.experts):
            names += parts if matches_all(plan.targets, parts) else []
        check_targets(plan.targets, names, dict(sorted(others.items())))


def _is_target(linear: Linear, plan: Plan, is_kept: bool) -> bool:
    if linear.experts and plan.keep_experts:
        return False
    if matches(plan.target_parameters, linear.parameter):
        return True
    if matches(plan.exclude, linear.name) or (linear.experts and plan.target_parameters):
        return False
    if plan.targets == ALL_LINEAR:
        return not is_kept and not (linear.experts and plan.dora)
    return (matches_stack if linear.experts else matches)(plan.targets, linear.name)


def _decide_site(
    weightless: nn.Module,
    linear: Linear,
    plan: Plan,
    is_kept: bool,
    is_trained: bool,
    packed: Mapping[str, WeightFormat],
) -> SiteDecision:
    is_target = _is_target(linear, plan, is_kept) and not is_trained
    if is_target and linear.experts and plan.dora:
        raise PlanError(f"dora=True cannot adapt {linear.name}: {_NO_DORA}")
    # bitsandbytes passes over stacks because it cannot do them, and not by choice.
    quant = "none" if is_kept or (packed and not linear.experts) else plan.quant
    format = weight_format(quant, *linear.shape, plan.block_size, plan.double_quant)
    format = packed.get(linear.shared_as, format)
    site = Site(
        format, linear.transposed, plan.scale_of(linear.name), plan.dropout, plan.precision,
        experts=linear.experts,
    )  # fmt: skip
    rank = plan.rank_of(linear.name) if is_target else 0
    owner = weightless.get_submodule(linear.parameter.rpartition(".")[0])
    declared = bool(linear.experts and getattr(owner, "is_transposed", False))
    is_router = linear.reason_to_keep == ROUTER
    return SiteDecision(
        linear.name, linear.parameter, linear.shared_as, site, rank, declared, is_router
    )


def _other_matrices(weightless: nn.Module, linears: list[Linear]) -> Iterator[Skip]:
    """The large parameters that are neither a linear's nor an embedding's, nor experts' biases."""
    known = {linear.shared_as for linear in linears}
    tables = {
        id(module.weight) for module in weightless.modules() if isinstance(module, nn.Embedding)
    }
    biases = {
        (linear.parameter.rpartition(".")[0], (linear.experts, linear.shape[0]))
        for linear in linears
        if linear.experts
    }
    for name, parameter in weightless.named_parameters():
        is_matrix = sum(size > 1 for size in parameter.shape) > 1
        is_bias = (name.rpartition(".")[0], tuple(parameter.shape)) in biases
        if is_matrix and not is_bias and name not in known and id(parameter) not in tables:
            shape = " x ".join(map(str, parameter.shape))
            reason = f"this {shape} parameter is not used as a linear's weight alone"
            yield Skip(name, "decide", f"{reason}, so it stays frozen and unquantized")
