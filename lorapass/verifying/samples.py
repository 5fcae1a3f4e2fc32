"""Random weights, adapters and batches that no wrong result can match by luck."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn

from lorapass.bind.weight_property import Slots
from lorapass.capture.dry_run import DryRunError, dry_run
from lorapass.capture.example_inputs import guess_examples
from lorapass.capture.graph_modules.modes import remove_dropout
from lorapass.capture.transformers_calls import training_defaults
from lorapass.config.plan import Plan
from lorapass.conventions import IGNORED_LABEL
from lorapass.errors import DataError
from lorapass.execution.compiled_model import compiled_of
from lorapass.execution.plain_model import analysis_copy
from lorapass.runtime.random.dropout_keys import stable_hash
from lorapass.runtime.torch_internals import AnyDropout, tree_map_only

TOKENS = 11
_MOST_ROWS = 33
_RANDOMNESS = re.compile(r".*(dropout|pdrop|layerdrop|drop_path|jitter|noise).*")
# The adapter's part of a linear's result, and the spread of biases and norm weights.
_SHARE = 0.1
_PROSE = (
    "She opened the door, looked outside and saw that it was raining again.",
    "Water boils at one hundred degrees and freezes at zero degrees.",
    "The train to the coast leaves every morning at half past seven.",
    "A compiler turns the text of a program into code for a machine.",
    "If you want to bake bread, you need flour, water, salt and time.",
)


def noise_like(like: Tensor, *seed: object) -> Tensor:
    """Normal noise of that shape, which depends on the `seed` alone."""
    generator = torch.Generator().manual_seed(stable_hash(*seed))
    return torch.randn(like.shape, generator=generator).to(like.device)


@torch.no_grad()
def randomize_weights(model: nn.Module, seed: int) -> None:
    """Add noise, so that no bias stays zero, no norm's weight one, and no matrix tiny."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            is_matrix = sum(size > 1 for size in parameter.shape) > 1
            # A model may multiply a small vector back up.
            size = min(float(parameter.abs().mean()), 1) or 1
            spread = max(parameter.shape[-2:]) ** -0.5 if is_matrix else _SHARE * size
            parameter.add_(noise_like(parameter, seed, name), alpha=spread)


@torch.no_grad()
def randomize_adapter(model: nn.Module, plan: Plan) -> None:
    """Give the adapter random values. With B = 0, every gradient of A would be 0."""
    decisions = compiled_of(model).decisions
    for site in (site for site in decisions.sites if site.rank and decisions.runs(site)):
        slots = Slots.of(site.parameter)
        a, b = model.get_parameter(slots.a), model.get_parameter(slots.b)
        a.copy_(noise_like(a, plan.seed, slots.a) / math.sqrt(a.shape[-1]))
        spread = _SHARE / plan.scale_of(site.name) / math.sqrt(site.rank)
        b.copy_(spread * noise_like(b, plan.seed, slots.b))
        if plan.dora and a.ndim == 2:
            magnitude = model.get_parameter(slots.magnitude)
            magnitude.mul_(1 + _SHARE * noise_like(magnitude, plan.seed, slots.magnitude))


def nudged(adapter: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The adapter, changed by about a rounding error."""
    return {key: values * (1 + 1e-6 * noise_like(values, key)) for key, values in adapter.items()}


def silence_randomness(model: nn.Module) -> None:
    """Switch off the model's own dropout and noise, which two runs could not draw alike."""
    for module in model.modules():
        if isinstance(module, AnyDropout):
            module.p = 0.0
        if isinstance(module, fx.GraphModule):
            remove_dropout(module)
        for holder in (module, getattr(module, "config", module)):
            for name, value in list(getattr(holder, "__dict__", {}).items()):
                if type(value) is float and _RANDOMNESS.fullmatch(name):
                    setattr(holder, name, 0.0)


def random_batch(model: nn.Module, plan: Plan) -> Mapping[str, Any]:
    """Random values in the shapes of the first guessed input that runs."""
    weightless = analysis_copy(model)
    try:
        guess = dry_run(weightless, guess_examples(weightless)).example
    except DryRunError as error:
        raise DataError(
            f"no guessed input runs ({error}), so verify cannot make up a batch: pass batch="
        ) from None
    tables = [len(each.weight) for each in weightless.modules() if isinstance(each, nn.Embedding)]
    generator = torch.Generator().manual_seed(plan.seed)

    def drawn(name: str, like: Tensor) -> Tensor:
        if like.is_floating_point():
            return torch.randn(like.shape, generator=generator).to(like.dtype)
        if "mask" in name:
            return like
        # Any embedding has the rows 0 and 1, and any loss those classes.
        bound = tables[0] if name == "input_ids" and len(tables) == 1 else 2
        return torch.randint(bound, like.shape, generator=generator).to(like.dtype)

    return {k: tree_map_only(Tensor, functools.partial(drawn, k), v) for k, v in guess.items()}


def ragged_batch(model: Any, plan: Plan, tokenizer: Any = None) -> Mapping[str, Any]:
    """Padded rows of unequal lengths that begin with a prompt. The plan divides them unevenly.

    With a tokenizer they are prose: on random tokens, a trained model magnifies rounding errors.
    """
    if getattr(model, "main_input_name", None) != "input_ids":
        raise DataError(
            f"{type(model).__name__} takes no input_ids, so verify cannot make up a batch: "
            "call lorapass.verify with batch="
        )
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", None)
    vocabulary = vocabulary or len(model.get_input_embeddings().weight)
    rows = min(2 * plan.dp * plan.microbatches + 1, max(_MOST_ROWS, plan.dp + 1))
    generator = torch.Generator().manual_seed(plan.seed)
    # Special tokens are at either end of a vocabulary.
    ids = torch.randint(vocabulary // 4, vocabulary * 3 // 4, (rows, TOKENS), generator=generator)
    if tokenizer is not None:
        texts = (" ".join(_PROSE[row % len(_PROSE) :] + _PROSE) for row in range(rows))
        tokens = [tokenizer(text)["input_ids"][:TOKENS] for text in texts]
        if all(len(row) == TOKENS and max(row) < vocabulary for row in tokens):
            ids = torch.tensor(tokens)
    mask = torch.arange(TOKENS) < TOKENS - torch.arange(rows)[:, None] * 3 % (TOKENS - 3)
    labels = ids.masked_fill(~mask, IGNORED_LABEL)
    labels[:, :2] = IGNORED_LABEL
    if classes := _classes_of(model):
        labels = labels[:, 2] % classes
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return batch | training_defaults(model, batch)


def _classes_of(model: Any) -> int:
    is_classifier = type(model).__name__.endswith("SequenceClassification")
    return model.config.num_labels if is_classifier else 0
