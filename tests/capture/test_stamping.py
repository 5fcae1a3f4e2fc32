"""Repeated layers get a copy of one trace, and a layer that differs in any way never does."""

import contextlib
import gc
import random
import types
import weakref
from unittest import mock

import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from lorapass.capture.dynamo import Traced, as_program
from tests.capture.tracing import Checked, needs_known_torch
from tests.support.models import quick_and_slow, ragged_batch, tiny_model

pytestmark = needs_known_torch
ODD = 3


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.window, self.scale, self.extra = index, None, 0.5, None
        self.linear, self.activation = nn.Linear(4, 4), torch.tanh

    def forward(self, x, *context):
        y = self.activation(self.linear(x)) * self.scale
        if self.window is not None:
            y = y.roll(self.window, 1)
        if self.training:
            y = y + 0.25
        return x + (y if self.extra is None else self.extra(self, y, *context))


class Layers(nn.Module):
    """`call(self, index, layer, x)` runs one layer."""

    def __init__(self, call=None, extra=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Parameter(torch.randn(4))
        self.layers = nn.ModuleList(map(Layer, range(5)))
        self.call, self.shared = call, types.SimpleNamespace(gain=1.0, seen=[])
        for layer in self.layers:
            layer.extra, layer.shared = extra, self.shared

    def forward(self, x):
        x = x * self.first
        for index, layer in enumerate(self.layers[:5]):
            x = layer(x) if self.call is None else self.call(self, index, layer, x)
        return x + sum(self.shared.seen)


@pytest.fixture
def stamped():
    """The indices of the layers that were stamped."""
    from lorapass.capture.dynamo.stamping.stamper import Stamper

    indices, original = [], Stamper._stamp

    def spy(stamper, recording, module_ids, callee, *rest):
        if isinstance(callee.value, Layer):
            indices.append(callee.value.index)
        return original(stamper, recording, module_ids, callee, *rest)

    with mock.patch.object(Stamper, "_stamp", spy):
        yield indices


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 32).view(2, 4, 4))

    def forward(self, x):
        return (x[..., None, None, :] @ self.weight).sum((-3, -2))


def low_rank(rank):
    torch.manual_seed(rank)
    return nn.Sequential(nn.Linear(4, rank), nn.Linear(rank, 4))


def scaled_by(factor):
    return lambda x: x * factor


def setting(name, value):
    return lambda layer: setattr(layer, name, value() if name == "linear" else value)


def without_bias(layer):
    layer.linear.bias = None


DIFFERENCES = {
    "window": setting("window", 2),
    "number": setting("scale", 0.75),
    "function": setting("activation", torch.sigmoid),
    "rank": setting("linear", lambda: low_rank(2)),
    "experts": setting("linear", Experts),
    "no bias": without_bias,
    "frozen": lambda layer: layer.linear.weight.requires_grad_(False),
    "eval": lambda layer: layer.eval(),
    "hook": lambda layer: layer.register_forward_hook(lambda module, args, out: out * 2),
    "inner hook": lambda layer: layer.linear.register_forward_pre_hook(lambda _, a: (a[0] + 1,)),
    "forward": lambda layer: setattr(layer.linear, "forward", torch.sin),
}


@pytest.mark.parametrize("name", quick_and_slow(DIFFERENCES, ["window", "experts", "hook"]))
def test_an_odd_layer_is_traced_by_itself(name, stamped):
    model = Checked(Layers())
    model.change(lambda each: DIFFERENCES[name](each.layers[ODD]))
    model.check()
    assert stamped == [1, 2, 4]


def test_a_stamped_layer_that_changes_later_is_traced_again(stamped):
    model = Checked(Layers())
    model.check()
    assert stamped == [1, 2, 3, 4]
    for index, name in enumerate(["number", "eval", "inner hook", "frozen"], start=1):
        model.change(lambda each, i=index, n=name: DIFFERENCES[n](each.layers[i]))
        model.check()
        assert len(model.graphs) == 1 + index


def test_new_weights_and_unread_attributes_need_no_new_trace():
    def edit(each):
        each.layers[ODD].linear.weight = nn.Parameter(torch.eye(4))
        each.layers[ODD].index = 9
        each.layers[2] = each.layers[1]

    model = Checked(Layers())
    model.check()
    model.change(edit)
    model.check(rows=2, tokens=7)
    assert len(model.graphs) == 1


def test_ranks_differ_between_layers_of_one_class(stamped):
    model = Layers()
    for layer in model.layers:
        layer.linear = low_rank(3 if layer.index == ODD else 2)
    Checked(model).check()
    assert stamped == [1, 2, 4]


def test_functions_with_one_code_differ_by_their_closures(stamped):
    model = Layers()
    for layer in model.layers:
        layer.activation = scaled_by(3 if layer.index == ODD else 2)
    Checked(model).check()
    assert stamped == [1, 2, 4]


def test_hooks_differ_by_their_order():
    model = Layers()
    for layer in model.layers:
        layer.register_forward_hook(lambda module, args, out: out * 0.5)
        layer.register_forward_hook(lambda module, args, out: out + 1, prepend=layer.index == ODD)
    Checked(model).check()


@pytest.mark.parametrize("pair", [(0, ODD), (2, ODD)])
def test_shared_weights_are_one_input_until_they_are_parted(pair):
    def tie(each):
        each.layers[pair[1]].linear.weight = each.layers[pair[0]].linear.weight

    def part(each):
        each.layers[pair[1]].linear.weight = nn.Parameter(torch.eye(4))

    model = Checked(Layers())
    model.change(tie)
    model.check()
    placeholders = model.graphs[0].graph.find_nodes(op="placeholder")
    weights = [each for each in placeholders if getattr(each.meta["example_value"], "ndim", 0) == 2]
    assert len(weights) == 4
    model.change(part)
    model.check()


def by_index(layer, y):
    return y * 2 if layer.index == ODD else y


def collects(layer, y):
    layer.shared.seen.append(y)
    return y


def counts(layer, y):
    layer.shared.gain = layer.shared.gain + 1
    return y * layer.shared.gain


def marks_itself(layer, y):
    layer.window = 1
    return y


def keeps_statistics(layer, y):
    layer.total.add_(y.detach().mean())
    return y


def reads_first_layer(layer, y, model):
    return y * model.layers[0].linear.bias


def sets_gain(model, index, layer, x):
    model.shared.gain = 2.0 if index == ODD else 1.0
    return layer(x)


def sets_scale(model, index, layer, x):
    if index == ODD:
        layer.scale = 2.0
    return layer(x)


def stores_input(model, index, layer, x):
    if index == 0:
        model.shared.start = x
    return layer(x)


class Notes:
    def __init__(self, value):
        self.value = value


class LayersWithNotes(Layers):
    def forward(self, x):
        x = x * self.first
        notes = Notes(x * 2)
        for index, layer in enumerate(self.layers):
            if index == ODD:
                notes.value = x * 3
            x = layer(x, notes)
        return x


def test_an_object_that_is_passed_to_each_layer_must_be_unchanged(stamped):
    Checked(LayersWithNotes(extra=lambda layer, y, notes: y * notes.value.tanh())).check()
    assert stamped == [1, 2, 4]


class LayersWithCounter(Layers):
    def forward(self, x):
        x, notes = x * self.first, Notes(iter(range(5)))
        for layer in self.layers:
            x = layer(x, notes)
        return x


def test_each_layer_advances_an_iterator_in_its_argument():
    Checked(LayersWithCounter(extra=lambda layer, y, notes: y * next(notes.value))).check()


def odd_without_gradients(model, index, layer, x):
    with torch.set_grad_enabled(index != ODD):
        y = layer(x)
    return x + y


def odd_checkpointed(model, index, layer, x):
    return checkpoint(layer, x, use_reentrant=False) if index == ODD else layer(x)


BEHAVIOURS = {
    "branch on the index": (None, by_index),
    "collected outputs": (None, collects),
    "shared counter": (None, counts),
    "own attribute": (None, marks_itself),
    "own buffer": (None, keeps_statistics),
    "way back": (lambda model, index, layer, x: layer(x, model), reads_first_layer),
    "argument": (lambda model, i, layer, x: layer(x, i == ODD), lambda _, y, odd: -y if odd else y),
    "shared setting": (sets_gain, lambda layer, y: y * layer.shared.gain),
    "set by the caller": (sets_scale, None),
    "stored input": (stores_input, lambda layer, y: y * layer.shared.start),
    "gradient mode": (odd_without_gradients, None),
    "one checkpoint": (odd_checkpointed, None),
    "all checkpoints": (None, lambda layer, y: checkpoint(layer.linear, y, use_reentrant=False)),
    "dropout": (None, lambda layer, y: nn.functional.dropout(y, 0.5)),
    "tensor hook": (None, lambda layer, y: (y.register_hook(lambda g: g * 2), y)[1]),
}
_QUICK = ["branch on the index", "collected outputs", "way back", "shared setting", "stored input"]


@pytest.mark.parametrize("name", quick_and_slow(BEHAVIOURS, _QUICK))
def test_layers_that_read_or_write_more_than_their_input(name):
    model = Layers(*BEHAVIOURS[name])
    for layer in model.layers:
        layer.register_buffer("total", torch.zeros(()))
    model = Checked(model)
    model.check()
    assert [each.window for each in model.model.layers] == [e.window for e in model.plain.layers]


def singled_out(model):
    odd = model.layers[ODD]
    model.shared.layer, model.shared.bias, model.shared.members = odd, odd.linear.bias, {odd}
    odd.mark = True
    for layer in model.layers:
        layer.method = torch.Tensor.cos if layer is odd else torch.Tensor.sin
    return model


UNGUARDED_QUESTIONS = {
    "is": lambda layer, y: -y if layer is layer.shared.layer else y,
    "equals": lambda layer, y: -y if layer == layer.shared.layer else y,
    "in a set": lambda layer, y: -y if layer in layer.shared.members else y,
    "same weight": lambda layer, y: -y if layer.linear.bias is layer.shared.bias else y,
    "__dict__": lambda layer, y: -y if layer.__dict__.get("mark") else y,
    "unbound method": lambda layer, y: layer.method(y),
}


@pytest.mark.parametrize("name", UNGUARDED_QUESTIONS)
def test_layers_differ_in_ways_that_dynamo_does_not_guard(name):
    Checked(singled_out(Layers(extra=UNGUARDED_QUESTIONS[name]))).check()


class Window(nn.Module):
    def forward(self, x, window, index):
        return x.roll(window, 1)


def test_an_index_that_is_only_passed_on_does_not_set_a_layer_apart(stamped):
    model = Layers(extra=lambda layer, y: layer.inner(y, layer.shift, layer.index))
    for layer in model.layers:
        layer.inner, layer.shift = Window(), 2 if layer.index == ODD else 1
    Checked(model).check()
    assert stamped == [1, 2, 4]


def test_a_setting_that_is_passed_to_a_stamp_is_guarded(stamped):
    model = Layers(lambda model, i, layer, x: layer(x, model.gains[i]), lambda _, y, gain: y * gain)
    model.gains = [1, 1, 1, 1, 1]
    model = Checked(model)
    model.check()
    assert stamped == [1, 2, 3, 4]
    model.change(lambda each: each.gains.__setitem__(ODD, 2))
    model.check()


SCALAR_USES = {
    "operand": (lambda layer, y: y * layer.count, [1, 2, 3, 4]),
    "size": (lambda layer, y: y * torch.ones(layer.count).shape[0], []),
    "number": (lambda layer, y: y * layer.count.item(), []),
}


@pytest.mark.parametrize("name", SCALAR_USES)
def test_layers_with_an_integer_tensor_are_stamped_unless_they_read_its_value(name, stamped):
    extra, expected = SCALAR_USES[name]
    model = Layers(extra=extra)
    for layer in model.layers:
        layer.register_buffer("count", torch.tensor(2 + layer.index))
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        Checked(model).check()
    assert stamped == expected


def test_each_layer_draws_its_own_random_number(stamped):
    model = Layers(extra=lambda layer, y: y * random.uniform(1, 2))
    Traced(model.forward, lambda module, inputs: module.forward)(torch.ones(2, 3, 4))
    assert stamped == []


def test_a_traced_model_is_freed():
    model = Layers()
    Traced(model.forward, lambda module, inputs: module.forward)(torch.ones(2, 3, 4))
    layer = weakref.ref(model.layers[ODD])
    del model
    gc.collect()
    assert layer() is None


def test_another_version_of_torch_traces_each_layer_and_says_so(stamped, notices):
    with (
        mock.patch("lorapass.capture.dynamo.traced.KNOWN_TORCH", "1.0."),
        mock.patch("lorapass.capture.dynamo.traced._NODES_THAT_TRACE_SLOWLY", 10),
    ):
        Checked(Layers()).check()
    assert stamped == []
    assert any("each layer is traced by itself" in each for each in notices())


def _described(module):
    """Each node with its operands, its type and the classes of the modules that it lies in."""
    positions = {node: index for index, node in enumerate(module.graph.nodes)}
    for node in module.graph.nodes:
        operands = fx.map_arg((node.args, node.kwargs), positions.get)
        modules = list(node.meta.get("nn_module_stack", {}).values())
        call = (node.target, modules) if node.op.startswith("call") else node.op
        yield call, operands, node.meta["value"], node.meta.get("writes")
        if node.op == "get_attr":
            yield from _described(getattr(module, node.target))


def _graph_of(model, batch):
    found = []

    def backend(module, inputs):
        as_program(module, inputs, {})
        found.extend(_described(module))
        found.extend(id(each) for each in inputs if isinstance(each, nn.Parameter))
        return module.forward

    Traced(model.forward, backend)(**batch)
    return found


def writes_to_results(model, index, layer, x):
    y = layer(x)
    return y.mul_(2) if index == ODD else y


def checkpointed_gpt2():
    model = tiny_model("gpt2", num_hidden_layers=3)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    return model, {"input_ids": ragged_batch()["input_ids"], "use_cache": False}


GRAPHS = {
    "in place": lambda: (Layers(writes_to_results), {"x": torch.ones(2, 3, 4)}),
    "llama": lambda: (
        tiny_model("llama", num_hidden_layers=3),
        {**ragged_batch(), "use_cache": False},
    ),
    "checkpoints": checkpointed_gpt2,
}


@pytest.mark.parametrize("name", quick_and_slow(GRAPHS, ["in place"]))
def test_passes_receive_the_graph_that_a_whole_trace_gives(name):
    model, batch = GRAPHS[name]()
    with_stamps = _graph_of(model, batch)
    with mock.patch("lorapass.capture.dynamo.frames.stamping", contextlib.nullcontext):
        assert with_stamps == _graph_of(model, batch)
