"""`passes=`: a user's own pass, lists that leave standard passes out, and what is refused."""

import copy
import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import lorapass
from lorapass import Plan
from lorapass.compiler.compile import Rewriter, checked_passes, compile_program
from lorapass.errors import PassError, PlanError
from lorapass.execution.compiled_model import is_transformed
from lorapass.passes import op_name
from lorapass.passes.ir.ops import subgraph_of
from lorapass.passes.ir.program import Variant
from tests.passes.models import Decoder
from tests.support.models import ragged_batch
from tests.support.ranks import run_ranks
from tests.support.reference import (
    Reference,
    assert_same_step,
    masks_of_step,
    randomize_adapter,
    transformed_pair,
)

EXAMPLES = Path(__file__).parents[2] / "examples"


@dataclasses.dataclass(frozen=True)
class Own:
    apply: Callable = lambda program: None
    name: str = "own"


def first(own):
    return lambda standard: [own, *standard]


def last(own):
    return lambda standard: [*standard, own]


def without(*names):
    return lambda standard: [each for each in standard if each.name not in names]


def small():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def test_the_example_fuses_its_op_and_keeps_the_gradients(capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = importlib.import_module("own_pass")
    example.main()
    printed = capsys.readouterr().out.splitlines()
    assert any(line.startswith("+") and "squared_relu(" in line for line in printed)
    plain, plan, ops = example.Mlp(), Plan(rank=4, precision="fp32"), []
    batch = {"x": torch.randn(5, 64), "target": torch.randn(5, 64)}
    look = Own(lambda program: ops.extend(map(op_name, program.nodes)))
    model = lorapass.transform(
        copy.deepcopy(plain),
        plan,
        example=batch,
        passes=lambda standard: [*example.with_own_pass(standard), look],
    )
    randomize_adapter(model)
    reference = Reference(plain, lorapass.adapter_state(model), plan)
    assert_same_step(copy.deepcopy(model), reference, batch)  # A copy keeps the passes.
    assert "squared_relu" in ops and "relu" not in ops


@pytest.mark.parametrize(
    ("passes", "settings", "message"),
    [
        ([Own()], {}, "must be a function .* not a list"),
        (lambda standard: standard.append(Own()), {}, "returned None"),
        (lambda standard: Own(), {}, "must return the list"),
        (last(Own), {}, "is a class"),
        (last(print), {}, "needs a `name`"),
        (last(Own(apply=None)), {}, "needs a method `apply"),
        (reversed, {}, "puts 'recompute' before 'rejoin-results'"),
        (lambda standard: standard * 2, {}, "'inline-checkpoints' twice"),
        (without("rejoin-results"), {}, "leave out 'rejoin-results' and keep 'fuse-loss'"),
        (without("scale-gradients"), {"precision": "fp16"}, "leave out 'scale-gradients'"),
        (without("cut-stages"), {"pp": 2}, "leave out 'cut-stages'"),
    ],
)
def test_a_bad_list_is_refused_before_the_model_changes(passes, settings, message):
    model = small()
    for function in (lorapass.transform, lorapass.backend, lorapass.inspect):
        with pytest.raises(PlanError, match=message):
            function(model, Plan(**settings), passes=passes)
    assert not is_transformed(model)


def test_a_list_may_be_made_around_a_pass_of_gpus():
    def passes(standard):
        at = [each.name for each in standard].index("share-rows")
        return [*standard[:at], Own(), *standard[at:]]

    report = lorapass.inspect(small(), hardware=lorapass.Hardware(gpu="h100"), passes=passes)
    assert report.pass_names[report.pass_names.index("own") + 1] == "share-rows"


def test_a_list_that_is_refused_only_for_its_graph_does_not_run_uncompiled():
    selectors = [reversed, list]
    model = lorapass.transform(small(), passes=lambda standard: selectors[-1](standard))
    selectors.pop()
    with pytest.raises(PlanError, match="must keep their order"):
        model(torch.ones(2, 8))


def test_verify_runs_the_passes_and_finds_a_wrong_one():
    def swap_the_activation(program):
        (node,) = (node for node in program.nodes if op_name(node) == "tanh")
        node.target = torch.sigmoid

    def matches(own):
        plan, batch = Plan(precision="fp32"), {"input": torch.randn(3, 8)}
        return lorapass.verify(small(), plan, batch=batch, passes=first(own)).matches

    assert matches(Own()) and not matches(Own(swap_the_activation))


def divide_by_zero(program):
    return 1 / 0


@pytest.mark.parametrize("entry", ["transform", "backend", "by name", "inspect"])
def test_an_exception_in_a_pass_is_that_passs_error(entry):
    model, passes, x = small(), last(Own(divide_by_zero)), torch.ones(2, 8)
    calls = {
        "transform": lambda: lorapass.transform(model, passes=passes)(x),
        "backend": lambda: torch.compile(model, backend=lorapass.backend(model, passes=passes))(x),
        "by name": lambda: torch.compile(model, backend="lorapass", options={"passes": passes})(x),
        "inspect": lambda: lorapass.inspect(model, passes=passes),
    }
    torch.compiler.reset()
    with pytest.raises(PassError, match="your pass 'own' failed: ZeroDivisionError") as caught:
        calls[entry]()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def return_the_input(program):
    program.output.args = ((program.graph.find_nodes(op="placeholder")[-1],),)


def forget_a_type(program):
    next(node for node in program.nodes if op_name(node) == "tanh").meta.clear()


@pytest.mark.parametrize("damage", [return_the_input, forget_a_type, lambda program: fx.Graph()])
def test_a_broken_graph_is_the_error_of_the_pass_that_broke_it(damage):
    with pytest.raises(PassError, match="your pass 'own'"):
        lorapass.transform(small(), passes=first(Own(damage)))(torch.ones(2, 8))


@pytest.fixture(scope="module")
def staged():
    """A traced graph, and its plan of two stages in fp16, each on two ranks."""
    traced, plan = [], Plan(pp=2, tp=2, sp=True, precision="fp16", recompute="full")
    keep = Own(lambda program: traced.append(program.copy()))
    lorapass.inspect(Decoder(), plan, example=ragged_batch(), passes=first(keep))
    return traced[0], plan


def test_each_variant_of_a_graph_gets_its_own_stages(staged):
    traced, plan = staged
    compilation = compile_program(traced.copy(), plan)
    for scales in (True, False):
        stages = compilation.finished(Variant(scales_gradients=scales)).stages
        regions = (subgraph_of(node) for stage in stages for node in stage.nodes)
        ops = {op_name(node) for region in filter(None, regions) for node in region.graph.nodes}
        assert len(stages) == 2 and ("scale_gradient" in ops) == scales


def expect_one_more_input(stage):
    received = stage.graph.find_nodes(op="placeholder")[-1]
    with stage.graph.inserting_after(received):
        stage.graph.placeholder("more").meta.update(received.meta)


def test_a_pass_after_the_cut_runs_on_each_stage_and_is_verified(staged):
    traced, plan = staged
    seen = []

    def damage_the_second(stage):
        seen.append(stage.is_stage)
        if len(seen) == 2:
            expect_one_more_input(stage)

    compilation = compile_program(traced.copy(), plan, passes=last(Own(damage_the_second)))
    with pytest.raises(PassError, match=r"your pass 'own' failed: .*stage 0 sends"):
        compilation.finished(Variant())
    assert seen == [True, True]


def test_a_report_tells_passes_of_one_name_apart():
    report = lorapass.inspect(small(), passes=lambda standard: [Own(), standard[1], Own()])
    assert report.pass_names == ("own", "simplify", "own#2")


def test_checkpoints_need_their_pass():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    with pytest.raises(PassError, match="leaves out 'inline-checkpoints'"):
        lorapass.inspect(Checkpointed(small()), passes=lambda standard: [])


def check_each_pass_left_out(among=None, **settings):
    """One trace serves all the lists: each call compiles a copy of it."""
    batch, compile = ragged_batch(), Rewriter.compile
    model, reference = transformed_pair(Decoder(), example=batch, dropout=0.2, **settings)
    names = [name for name in checked_passes(None, Plan(**settings)) if name != "cut-stages"]
    lists = [without(*names), *(without(n) for n in among or names if n != "rejoin-results")]

    def compile_at_each_call(rewriter, program):
        def run(*inputs):
            rewriter.decisions = dataclasses.replace(rewriter.decisions, passes=lists[0])
            return compile(rewriter, program.copy())(*inputs)

        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rewriter, "compile", compile_at_each_call)
        for step in range(1, len(lists) + 1):
            model.zero_grad()
            for value in reference.state.values():
                value.grad = None
            reference.mask_of = masks_of_step(step, 0.2)
            assert_same_step(model, reference, batch)
            lists.pop(0)


def test_gradients_are_right_without_any_one_pass_or_all():
    check_each_pass_left_out(recompute="full")


@pytest.mark.slow
def test_ranks_are_right_without_any_one_parallel_pass_or_all():
    sharded = {"tp": 2, "sp": True}
    among = sorted({*checked_passes(None, Plan(**sharded))} - {*checked_passes(None, Plan())})
    run_ranks(2, check_each_pass_left_out, [*among, "fuse-siblings", "fuse-loss"], **sharded)


@pytest.mark.slow
def test_stages_are_right_without_the_lowering_or_the_fused_loss():
    run_ranks(2, check_each_pass_left_out, ["lower-linears", "fuse-loss", "recompute"], pp=2)
