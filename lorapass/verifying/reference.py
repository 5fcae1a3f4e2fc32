"""Plain autograd on bitsandbytes' decoded weights. No pass, kernel or bound layer takes part.

Each adapted weight is formed whole, as `W + s B A`, and the model's own code runs on it. So the
reference is right however the model uses its weights.
"""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lorapass.adapters.keys import MAGNITUDE, PREFIX, A, B, entries_of
from lorapass.bind.bind import owner_of
from lorapass.bind.weight_property import Slots
from lorapass.capture.example_inputs import copy_on, split_example
from lorapass.config.plan import Plan
from lorapass.decide.decisions import Decisions, SiteDecision
from lorapass.notices import notice
from lorapass.runtime.kernels.quantize import quantize
from lorapass.runtime.quant.registry import weight_format
from lorapass.runtime.random.dropout_keys import current_mask, dropout_step, stable_hash
from lorapass.runtime.torch_internals import tree_map_only
from lorapass.verifying.objective import objective_of


class StepResult(NamedTuple):
    """One step's loss, and its gradients under PEFT's keys."""

    loss: float
    grads: dict[str, Tensor]


def decoded(weight: Tensor, plan: Plan) -> Tensor:
    """An `[out, in]` matrix, after the plan's quantization."""
    if plan.quant == "none":
        return weight.float()
    flat = weight.float().flatten()
    if plan.quant == "int8":
        blocks = nn.functional.pad(flat, (0, -len(flat) % plan.block_size))
        blocks = blocks.view(-1, plan.block_size)
        step = (blocks.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo().tiny)
        return ((blocks / step).round() * step).flatten()[: len(flat)].view(weight.shape)
    try:
        import bitsandbytes.functional as bnb
    except ImportError:
        notice(
            "without bitsandbytes, the reference's 4-bit weights come from lorapass's quantizer, "
            "so a fault in it would not show: pip install bitsandbytes for an independent one"
        )
        format = weight_format(plan.quant, 1, len(flat), plan.block_size, plan.double_quant)
        return format.decode(quantize(flat[None], format)).view(weight.shape)
    codes, state = bnb.quantize_4bit(
        flat, blocksize=plan.block_size, compress_statistics=plan.double_quant,
        quant_type=plan.quant,
    )  # fmt: skip
    return bnb.dequantize_4bit(codes, state).flatten().view(weight.shape)


def dropout_factors(name: str, x: Tensor, probability: float, seed: int, step: int) -> Tensor:
    """A site's mask, as one process that takes the whole batch at once would draw it."""
    tokens = x[..., 0].numel()
    with dropout_step(seed, step):
        mask = current_mask(probability, stable_hash(name), tokens)
    return mask.factors(tokens, x.shape[-1]).view_as(x).to(x)


class Reference:
    """The model under plain autograd, with a plan's quantization and adapters.

    It takes over `plain`. Of the decisions it reads only which weights are quantized and adapted.
    `is_decoded` says that the weights have been through their quantization already, and
    `has_loss` that the model returns its loss.
    """

    def __init__(
        self,
        plain: nn.Module,
        decisions: Decisions,
        is_decoded: bool = False,
        has_loss: bool = True,
    ) -> None:
        self._has_loss = has_loss
        self._model, self._plan = plain.float().requires_grad_(False).train(), decisions.plan
        self._adapted = [site for site in decisions.sites if site.rank]
        self._keys = {e.path: e.key.removesuffix(A).removesuffix(B) for e in entries_of(decisions)}
        self._trained = {path: plain.get_parameter(path).clone() for path in decisions.trained}
        quantized = {s.shared_as: s for s in decisions.sites if s.site.format.is_quantized}
        for site in () if is_decoded else quantized.values():
            weight = _outputs_first(plain.get_parameter(site.parameter), site)
            for matrix in weight if weight.ndim > 2 else [weight]:
                matrix.copy_(decoded(matrix, self._plan))

    def step(
        self,
        adapter: Mapping[str, Tensor],
        batch: Mapping[str, Any],
        dtype: torch.dtype = torch.float32,
    ) -> StepResult:
        """The first step with that adapter, with the whole model in `dtype`."""
        model = self._model if dtype == torch.float32 else copy.deepcopy(self._model).to(dtype)
        trained = {PREFIX + path: values for path, values in self._trained.items()}
        leaves = {key: t.detach().requires_grad_() for key, t in {**adapter, **trained}.items()}
        weights = {path: leaves[PREFIX + path].to(dtype) for path in self._trained}
        hooks = []
        for site in self._adapted:
            base = _outputs_first(self._model.get_parameter(site.parameter), site)
            merged = self._merged(site, base, leaves)
            weights[site.parameter] = _outputs_first(merged, site).to(dtype).contiguous()
            if self._plan.dropout and base.ndim == 2:
                hook = functools.partial(self._drop_out, site.name, (merged - base).to(dtype))
                hooks.append(owner_of(model, site.parameter)[0].register_forward_hook(hook))
        batch = tree_map_only(Tensor, lambda t: _as(t, dtype), copy_on("cpu", batch))
        objective = functools.partial(objective_of, batch=batch, has_loss=self._has_loss)
        weights = {f"model.{path}": weight for path, weight in weights.items()}
        try:
            loss = torch.func.functional_call(
                _WithBackward(model, objective), weights, *split_example(batch), tie_weights=False
            )
        finally:
            for handle in hooks:
                handle.remove()
        grads = {k: torch.zeros_like(t) if t.grad is None else t.grad for k, t in leaves.items()}
        return StepResult(float(loss.detach()), grads)

    def _merged(self, site: SiteDecision, base: Tensor, leaves: Mapping[str, Tensor]) -> Tensor:
        key, scale = self._keys[Slots.of(site.parameter).a], self._plan.scale_of(site.name)
        a, b = leaves[key + A], leaves[key + B]
        if base.ndim == 3:  # A stack of experts, in the layout of PEFT's target_parameters.
            a, b = a.unflatten(0, (len(base), -1)), b.unflatten(1, (-1, len(base)))
            is_flipped = getattr(owner_of(self._model, site.parameter)[0], "is_transposed", False)
            change = torch.einsum("ore,eri->eio" if is_flipped else "ore,eri->eoi", b, a)
            return base + scale * _outputs_first(change, site)
        merged = base + scale * b @ a
        if key + MAGNITUDE in leaves:
            merged = merged * (leaves[key + MAGNITUDE] / merged.detach().norm(dim=1))[:, None]
        return merged

    def _drop_out(self, name: str, change: Tensor, module: Any, inputs: Any, y: Tensor) -> Tensor:
        """A forward hook for adapter dropout: only the weight's `change` sees the mask."""
        x, plan = inputs[0], self._plan
        return y + (x * (dropout_factors(name, x, plan.dropout, plan.seed, step=1) - 1)) @ change.T


class _WithBackward(nn.Module):
    """Forward and backward as one call, so that checkpoints run again with the same weights."""

    def __init__(self, model: nn.Module, objective: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model, self._objective = model, objective

    def forward(self, /, *args: Any, **kwargs: Any) -> Tensor:
        loss = self._objective(self.model(*args, **kwargs))
        if loss.requires_grad:
            loss.backward()
        return loss


def _outputs_first(weight: Tensor, site: SiteDecision) -> Tensor:
    return weight.mT if site.site.transposed else weight


def _as(value: Tensor, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if value.is_floating_point() else value
