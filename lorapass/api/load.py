"""`load`: a transformed model straight from a checkpoint, one tensor at a time."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lorapass.adapters.folders import tokenizer_folder
from lorapass.adapters.keys import PREFIX
from lorapass.adapters.model_class import skeleton_for
from lorapass.adapters.stored import StoredAdapter
from lorapass.analysis.memory_advice import explaining_out_of_memory
from lorapass.api.transform import compile_model, decide_together, join_with_passes
from lorapass.bind.origin import origin_of
from lorapass.config.plan import Plan, checked_plan
from lorapass.decide.decisions import Decisions, Parameter
from lorapass.distributed.devices import choose_device
from lorapass.errors import AdapterError, ModelError, PlanError
from lorapass.execution.compiled_model import compiled_of
from lorapass.execution.modality import fit_to_modality
from lorapass.notices import notice, own_notices
from lorapass.passes.manager import PassSelector
from lorapass.pretrained import open_pretrained
from lorapass.pretrained.processor import skeleton_of
from lorapass.runtime.quant.format import WeightFormat
from lorapass.runtime.quant.packed import Packed
from lorapass.utils.fingerprints import decoded_from, quant_of
from lorapass.utils.revisions import at_revision


@own_notices()
def load(
    name_or_folder: str | os.PathLike[str],
    plan: Plan | None = None,
    *,
    revision: str | None = None,
    vocab_size: int | None = None,
    images: bool | None = None,
    device: str | torch.device | None = None,
    passes: PassSelector | None = None,
) -> Any:
    """A transformed Hugging Face model, in training mode. Each weight is quantized as it arrives.

    Args:
        name_or_folder: A name on the Hub, a folder with safetensors, or a GGUF file.
        plan: What to do to the model. By default `Plan()`.
        revision: A branch, tag or commit of a model on the Hub.
        vocab_size: Resizes the embedding and the head for added tokens, whose rows start as the
            mean of the others.
        images: True builds the class that reads images, where the causal LM has no tower for
            them. With False, a tower that text never reaches gets no adapter.
        device: "cpu" (the default), "cuda", "cuda:N" or "auto".
        passes: A function from the standard list of passes to the list to run.

    Example:
        model = lorapass.load("HuggingFaceTB/SmolLM2-135M", lorapass.Plan(rank=16))
    """
    plan = checked_plan(plan)
    if not isinstance(name_or_folder, str | os.PathLike):
        raise ModelError(
            f"expected a model's name or path, not a {type(name_or_folder).__name__}: for a model "
            "that is loaded already, use lorapass.transform"
        )
    if device is None and torch.cuda.is_available():
        notice('the model loads on the CPU, although there is a GPU: pass device="cuda" to use it')
    chosen = choose_device("cpu" if device is None else device, plan.world_size)
    join_with_passes(plan, passes)
    checkpoint = PretrainedSource(at_revision(name_or_folder, revision), chosen, images)
    checkpoint.compile(dataclasses.replace(checkpoint.prepare(plan, vocab_size), passes=passes))
    return checkpoint.model.train()


class PretrainedSource:
    """A model without weights, and the way to read them. `images` is as for `load`."""

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        device: torch.device | None = None,
        images: bool | None = None,
    ) -> None:
        self.device = device or torch.device("cpu")
        self.pretrained = open_pretrained(name_or_folder)
        self._images = images
        self.model: Any = skeleton_of(self.pretrained, images)
        self._supplied: dict[str, Tensor] = {}
        self._resized: set[str] = set()
        self._kept_packed: set[str] = set()

    def prepare(self, plan: Plan, vocab_size: int | None) -> Decisions:
        """Decide for the model, and read its buffers. No weight is read yet."""
        model = self.model
        if vocab_size is not None and (type(vocab_size) is not int or vocab_size < 1):
            raise PlanError(f"vocab_size={vocab_size!r} is invalid: it must be a number from 1")
        plan = fit_to_modality(model, plan, self._images)
        # A plan that does not fit is refused before any weight is fetched.
        decisions = decide_together(model, plan, device=self.device)
        tensors, before = len(list(model.parameters())), decisions.parameters
        self.weights = self.pretrained.weights(model, self._supplied.keys())
        if vocab_size is not None:
            with torch.random.fork_rng(devices=[]):
                model.resize_token_embeddings(vocab_size, mean_resizing=False)
        is_untied = len(list(model.parameters())) != tensors
        is_amended = is_untied or self.pretrained.config.dtype is None
        packed = self._packed_formats(before)
        if is_amended or vocab_size is not None or packed:
            decisions = decide_together(model, plan, None, packed, self.device)
        after, bound = decisions.parameters, (*decisions.tables, *decisions.sites)
        quantized = {each.parameter for each in bound if each.site.format.is_quantized}
        self._kept_packed = packed.keys() & quantized
        self._resized = {path for path in after if after[path].shape != before[path].shape}
        for name, buffer in model.named_buffers():
            if name in self.weights.names:
                buffer.copy_(self.weights.read(name))
        return decisions

    def _packed_formats(self, stored: Mapping[str, Parameter]) -> dict[str, WeightFormat]:
        """The checkpoint's, but for weights that get other values than it has."""
        held = dict(self.model.named_parameters(remove_duplicate=False))
        supplied = {held[path] for path in held.keys() & self._supplied.keys()}
        return {
            path: format
            for path, format in self.weights.packed_formats.items()
            if held[path].shape == stored[path].shape
            if format.can_encode or held[path] not in supplied
        }

    def prepare_for(self, adapter: StoredAdapter, base: Plan, any_task: bool = False) -> Decisions:
        """Decide with the adapter's shape and vocabulary. One that does not fit is refused.

        `model` becomes the class that it was trained on: a language model, unless `any_task`.
        """
        self.model = skeleton_for(adapter, self.pretrained, self.model)
        if not any_task and not self.model.can_generate():
            name = type(self.model).__name__
            raise AdapterError(f"{adapter.folder} is for a {name}, which writes no text")
        stacks = [path for path, p in self.model.named_parameters() if p.ndim == 3]
        adapter = adapter.for_model(self.model).with_target_parameters(stacks)
        self._supplied = {key.removeprefix(PREFIX): t for key, t in adapter.tensors.items()}
        decisions = self.prepare(adapter.plan_on(base, self.model), _vocabulary_of(self, adapter))
        adapter.check(self.model, decisions)
        if self.weights.packed_formats:
            adapter.check_codes(decisions.plan.quant)
        return decisions

    def compile(self, decisions: Decisions) -> None:
        """Read the weights, and transform the model as decided."""
        name = self.pretrained.repository.pinned_name
        with explaining_out_of_memory(name, decisions.plan, self.device, None, self._images):
            compile_model(self.model, decisions, self.read, device=self.device)
        origin = origin_of(self.model)
        origin.foreign |= self._resized
        origin.samples = {path: self.labelled(path, text) for path, text in origin.samples.items()}
        for path, values in compiled_of(self.model).untrained.items():
            if path in self._supplied and path in self.weights.names:  # The adapter gave them.
                base = self.weights.read(path)
                values[: len(base)] = base[: len(values)]

    def labelled(self, path: str, sample: str) -> str:
        """A sample of what `read` gives, with the type from which that was decoded."""
        is_packed = quant_of(sample) != "none"
        return sample if is_packed else decoded_from(self.weights.quant_of(path), sample)

    def read(self, path: str) -> Tensor | Packed:
        """A parameter's values on the device, until the model is bound."""
        if path in self._kept_packed:
            packed = self.weights.read_packed(path)
            return packed._replace(stored=packed.stored.to(self.device))
        parameter = self.model.get_parameter(path)
        values = self._supplied[path].clone() if path in self._supplied else self.weights.read(path)
        values = values.to(self.device, parameter.dtype)
        if values.shape == parameter.shape:
            return values
        mean = values.mean(0, keepdim=True, dtype=torch.float32).to(values.dtype)
        added = mean.expand(max(len(parameter) - len(values), 0), *values.shape[1:])
        return torch.cat([values[: len(parameter)], added])


def _vocabulary_of(checkpoint: PretrainedSource, adapter: StoredAdapter) -> int | None:
    """The size to which the adapter's embedding or head was resized, if it was."""
    model = checkpoint.model
    if model.main_input_name != "input_ids" and not model.can_generate():
        return None
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    for path, module in model.named_modules():
        rows = adapter.rows_of(f"{path}.weight") if module in ends else None
        if rows is not None and rows != len(module.weight):
            return rows
    if folder := tokenizer_folder(adapter.folder):
        size = len(checkpoint.pretrained.tokenizer(folder))
        if (added := size - len(ends[0].weight)) > 0:
            notice(f"the adapter stores no rows for {added} added tokens: they get the mean row")
            return size
    return None
