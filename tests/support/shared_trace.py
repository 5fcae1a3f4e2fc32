"""One Dynamo trace for several plans. Tracing takes 30 times as long as the passes."""

import dataclasses
from unittest import mock

from torch import fx

from lorapass.compiler.compile import Rewriter
from lorapass.distributed.mesh import join
from lorapass.execution.compiled_model import compiled_of
from lorapass.runtime.ops.linear.site import Site

# The settings on which neither the bound weights nor the traced graph depend.
_SHAREABLE = {"sp", "mc2", "recompute", "schedule", "microbatches"}


def under_each(model, variants, check):
    """Call `check()` once for each variant of the model's plan, a dict of changed settings.

    Each graph that Dynamo traces meanwhile goes through the passes once for each variant.
    """
    plan = compiled_of(model).decisions.plan
    compile_graph, compiled = Rewriter.__call__, []
    assert all(variant.keys() <= _SHAREABLE for variant in variants)
    plans = [dataclasses.replace(plan, **variant) for variant in variants]

    def compile_each(rewriter, module, inputs):
        current, functions = dataclasses.replace(plan), []
        compiled.append(functions)
        for each in plans:
            vars(plan).update(vars(each))
            functions.append(compile_graph(rewriter, _copy_for(each, module), inputs))
        vars(plan).update(vars(current))
        return lambda *values: functions[plans.index(plan)](*values)

    with mock.patch.object(Rewriter, "__call__", compile_each):
        for variant, each in zip(variants, plans, strict=True):
            join(each)
            vars(plan).update(vars(each))
            try:
                check()
            except Exception as error:
                error.add_note(f"with {variant}")
                raise
    # A model whose graph fails to compile runs untraced, which would check no pass.
    assert {len(functions) for functions in compiled} == {len(plans)}


def _copy_for(plan, module):
    """A copy of a traced graph, in which each sharded weight names this plan's `mc2`."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        for index, value in enumerate(node.args):
            if isinstance(value, str) and '"tp_group"' in value:
                site = Site.decode(value)
                tp_group = site.sharding.tp_group._replace(mc2=plan.mc2)
                sharding = dataclasses.replace(site.sharding, tp_group=tp_group)
                node.update_arg(index, dataclasses.replace(site, sharding=sharding).encode())
    return fx.GraphModule(module, graph)
