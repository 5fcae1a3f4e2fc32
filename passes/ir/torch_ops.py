"""The one table of torch's ops: their operands, their traits, and their cost rules.

A trace gives their types, each rank runs them alone, and their traits say how a shard passes
through them. An op that the table lacks gets the caution that an undeclared op does.
"""

import ast
import functools
from typing import Any

import torch

from lorapass.runtime.core import op_costs as costs
from lorapass.runtime.core.op import Declaration, Operand, Signature
from lorapass.runtime.core.traits import Trait

# Other spellings of the table's names.
ALIASES = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("multiply", "rmul"), "mul"),
    **dict.fromkeys(("concat", "concatenate"), "cat"),
    **dict.fromkeys(("swapaxes", "swapdims"), "transpose"),
    "_get_data_attr": "data",
    "radd": "add",
    "and_": "and",
    "or_": "or",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
    "broadcast_to": "expand",
    "scaled_dot_product_attention": "attention",
}
# The ATen ops that Dynamo records, from torch 2.14, for reading or setting a tensor's attribute.
ATTRIBUTE_OPS = {
    "aten.numpy_T": "T",
    "aten.mT": "mT",
    "aten.matrix_H": "H",
    "aten.mH": "mH",
    "aten.shallow_copy_data_": "set_",
}

_COPY = Trait.MOVES_DATA | Trait.ELEMENTWISE
_NORM = Trait.ALONG_DIMS
_SUM = Trait.POINTWISE | Trait.SAVES_NO_VALUES
_DRAWS = Trait.RANDOM | Trait.DROPOUT

# Names, operands, traits, cost rule. Operands are in torch's order, and those after `*` have no
# position. `a|b` goes by both names; `x` is also `input`, and `dim` also `axis`.
_TABLE: list[tuple[str, str, Trait, Any]] = [
    # Arithmetic
    ("add sub rsub", "x other * alpha=1", _SUM, costs.passes_gradient),
    ("mul", "x other", Trait.POINTWISE, costs.product),
    ("div", "x other * rounding_mode", Trait.POINTWISE, None),
    ("rdiv rtruediv", "x other", Trait.POINTWISE, None),
    ("pow", "x exponent", Trait.POINTWISE, None),
    ("log", "x", Trait.POINTWISE, None),
    ("sqrt rsqrt reciprocal", "x", Trait.POINTWISE, costs.saves_result),
    ("neg", "x", Trait.POINTWISE, costs.saves_nothing),
    ("square log1p erf abs sin cos expm1 sign", "x", Trait.POINTWISE, None),
    ("maximum minimum", "x other", Trait.POINTWISE, None),
    ("clamp", "x min max", Trait.POINTWISE, None),
    ("clamp_min", "x min", Trait.POINTWISE, None),
    ("clamp_max", "x max", Trait.POINTWISE, None),
    # `torch.where` and `Tensor.where` differ in their order.
    ("where", "*operands", Trait.POINTWISE, costs.saves_frozen),
    ("masked_fill", "x mask value", Trait.POINTWISE, costs.saves_frozen),
    ("gt ge lt le eq ne and or", "x other", Trait.ELEMENTWISE, None),
    ("invert logical_not isnan", "x", Trait.ELEMENTWISE, None),
    ("real imag", "x", Trait.ELEMENTWISE | Trait.PURE, costs.view),
    ("floordiv", "x other", Trait.PURE, None),
    # Activations
    ("relu sigmoid tanh exp", "x", Trait.POINTWISE, costs.saves_result),
    ("gelu", "x * approximate='none'", Trait.POINTWISE, None),
    ("leaky_relu", "x negative_slope=0.01", Trait.POINTWISE, None),
    ("softplus", "x beta=1 threshold=20", Trait.POINTWISE, None),
    ("silu mish relu6 elu selu celu", "x", Trait.POINTWISE, None),
    ("hardswish hardtanh logsigmoid", "x", Trait.POINTWISE, None),
    # Reductions and norms
    ("mean sum", "x dim keepdim=False * dtype", Trait.ALONG_DIMS, costs.saves_nothing),
    ("amax amin logsumexp", "x dim keepdim=False", Trait.ALONG_DIMS, None),
    ("var std", "x dim unbiased=True keepdim=False * correction", Trait.ALONG_DIMS, None),
    ("cumsum", "x dim", Trait.ALONG_DIMS, costs.saves_nothing),
    ("softmax log_softmax", "x dim", Trait.SOFTMAX, costs.saves_result),
    ("layer_norm", "x normalized_shape weight bias eps=1e-5", _NORM, costs.saves_operands),
    ("rms_norm", "x normalized_shape weight eps", _NORM, costs.saves_operands),
    ("normalize", "x p=2.0 dim=1 eps=1e-12", Trait.ALONG_DIMS, None),
    # As in `torch.nn.functional`. `torch` itself has the weights before the statistics.
    ("batch_norm", "x running_mean running_var weight bias training=False", Trait.WRITES_ANY, None),
    ("instance_norm", "x running_mean running_var weight bias training|use_input_stats=True",
     Trait.WRITES_ANY, None),
    ("topk", "x k dim=-1", Trait.SELECTS, None),
    ("sort argsort", "x dim=-1 descending=False", Trait.SELECTS, None),
    ("argmax max", "x dim|other keepdim=False", Trait.SELECTS, None),
    ("min", "x dim|other keepdim=False", Trait.NONE, None),
    # Casts and views
    ("to type", "x *options", Trait.CAST, costs.cast),
    ("type_as", "x other", Trait.CAST, costs.cast),
    ("float bfloat16 half double", "x", Trait.CAST, costs.cast),
    ("view reshape", "x *shape", Trait.RESHAPE, costs.reshape),
    ("flatten", "x start_dim=0 end_dim=-1", Trait.RESHAPE, costs.reshape),
    ("unflatten", "x dim sizes", Trait.RESHAPE, costs.reshape),
    ("squeeze unsqueeze", "x dim", Trait.RESHAPE, costs.reshape),
    ("view_as reshape_as", "x other", Trait.NONE, costs.reshape),
    ("transpose", "x dim0|axis0 dim1|axis1", Trait.PERMUTE, costs.view),
    ("permute", "x *dims", Trait.PERMUTE, costs.view),
    ("t T mT", "x", Trait.PERMUTE, costs.view),
    ("contiguous", "x", _COPY | Trait.SAVES_NO_VALUES, costs.reshape),
    ("clone", "x", _COPY, costs.passes_gradient),
    ("detach", "x", Trait.PURE, costs.view),
    ("expand", "x *shape", Trait.EXPAND | Trait.ALIGNED, costs.part),
    ("expand_as", "x other", Trait.NONE, costs.part),
    ("repeat_interleave", "x repeats dim", Trait.REPEAT, costs.saves_nothing),
    ("repeat", "x *repeats", Trait.NONE, costs.saves_nothing),
    ("pad", "x pad mode='constant' value", Trait.PAD, costs.saves_nothing),
    # Parts
    ("getitem", "x index", Trait.INDEX, costs.part),
    ("narrow", "x dim start length", Trait.SLICE | Trait.ALIGNED, costs.part),
    ("select", "x dim index", Trait.SLICE, costs.part),
    ("split", "x|tensor sizes|split_size|split_size_or_sections dim=0",
     Trait.SLICE | Trait.ALIGNED, costs.part),
    ("chunk", "x chunks dim=0", Trait.SLICE | Trait.ALIGNED, costs.part),
    ("unbind", "x dim=0", Trait.SLICE, costs.part),
    ("cat", "parts|tensors dim=0", Trait.JOIN | Trait.ALIGNED, costs.passes_gradient),
    ("stack", "parts|tensors dim=0", Trait.JOIN, costs.saves_nothing),
    ("index_select gather", "x dim index", Trait.NONE, costs.saves_frozen),
    ("index_copy index_add", "x dim index source", Trait.NONE, None),
    ("copy", "x source|src", Trait.NONE, None),
    ("setitem", "x index value", Trait.IN_PLACE, None),
    ("iand ior ixor ipow imod ifloordiv ilshift irshift", "x other", Trait.IN_PLACE, None),
    # Products
    ("matmul", "x other", Trait.BATCHED, costs.matmul),
    ("bmm", "x other|mat2", Trait.BATCHED, costs.matmul),
    ("baddbmm", "bias|input x|batch1 other|batch2 * beta=1 alpha=1", Trait.BATCHED, costs.matmul),
    ("mm", "x other|mat2", Trait.MATMUL, costs.matmul),
    ("addmm", "bias|input x|mat1 other|mat2 * beta=1 alpha=1", Trait.MATMUL, costs.matmul),
    ("linear", "x other|weight bias", Trait.MATMUL, costs.matmul),
    ("grouped_mm", "x|mat_a other|mat_b|mat2|weight offs * bias out_dtype", Trait.MATMUL, None),
    ("addbmm", "bias|input x|batch1 other|batch2 * beta=1 alpha=1", Trait.MATMUL, None),
    ("bilinear _int_mm _scaled_mm", "x other", Trait.MATMUL, None),
    ("einsum", "equation *factors", Trait.EINSUM, None),
    # The parts of a model
    ("embedding", "ids|input weight padding_idx max_norm norm_type=2.0 scale_grad_by_freq=False",
     Trait.EMBEDDING, costs.embedding),
    ("attention", "query key value mask|attn_mask dropout_p=0.0 is_causal=False * scale "
     "enable_gqa=False", Trait.ATTENTION, costs.attention),
    ("cross_entropy", "x labels|target weight size_average ignore_index=-100 reduce "
     "reduction='mean' label_smoothing=0.0", Trait.LOSS, costs.cross_entropy),
    ("nll_loss", "x labels|target weight size_average ignore_index=-100 reduce reduction='mean'",
     Trait.LOSS, None),
    # Random and unset values. `torch_op` also asks torch which ops are random.
    ("dropout", "x p=0.5 training|train=True", Trait.DROPOUT, costs.dropout),
    ("dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout", "x", Trait.RANDOM, None),
    ("gumbel_softmax", "x|logits", Trait.RANDOM, None),
    ("empty empty_strided", "*shape", Trait.UNINITIALIZED, None),
    ("empty_like new_empty new_empty_strided", "x", Trait.UNINITIALIZED, None),
    # Sizes and modes
    ("size", "x dim", Trait.SIZE, None),
    ("shape numel", "x", Trait.SIZE, None),
    ("arange _log_api_usage_once", "*operands", Trait.PURE, None),
    ("_set_grad_enabled", "enabled", Trait.MODE_SWITCH, None),
    ("_enter_inference_mode", "enabled", Trait.MODE_SWITCH, None),
    ("_enter_autocast", "device_type dtype enabled=True", Trait.MODE_SWITCH, None),
    ("_exit_autocast _exit_inference_mode", "mode", Trait.MODE_SWITCH, None),
]  # fmt: skip
_ROWS = {name: row[1:] for row in _TABLE for name in row[0].split()}
_ALSO_CALLED = {"x": "input", "dim": "axis"}


def is_torch_name(name: str) -> bool:
    """Whether the table has an op of this name."""
    return name in _ROWS


@functools.cache
def torch_op(name: str) -> Declaration:
    """The declaration of the op of torch's that `op_name` calls `name`."""
    writes = name.endswith("_") and name not in _ROWS
    operands, traits, cost = _ROWS.get(name.removesuffix("_")) or _unlisted(name)
    if writes:
        traits = Trait.IN_PLACE | (Trait.RANDOM if traits & _DRAWS else Trait.NONE)
    if "foreach" in name:
        traits |= Trait.WRITES_ANY
    rules = {} if cost is None else {"cost": cost}
    return Declaration(name, _parsed(operands), traits | Trait.RANK_LOCAL, **rules)


def _unlisted(name: str) -> tuple[str, Trait, None]:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, each) for each in getattr(packet, "overloads", list)()]
    is_random = any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)
    return "x", Trait.RANDOM if is_random else Trait.NONE, None


def _parsed(operands: str) -> Signature:
    signature: dict[str, Operand] = {}
    positional, _, keyword_only = operands.partition(" * ")
    for position, text in [
        *enumerate(positional.split()),
        *((None, text) for text in keyword_only.split()),
    ]:
        spellings, _, default = text.partition("=")
        names = spellings.lstrip("*").split("|")
        has_own_input = "|input" in operands
        also = [_ALSO_CALLED[n] for n in names if n in _ALSO_CALLED and not has_own_input]
        value = ast.literal_eval(default) if default else None
        operand = Operand(position, (*names, *also), value, text.startswith("*"))
        signature |= dict.fromkeys(names, operand)
    return signature
