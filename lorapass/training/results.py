"""What a run writes beside its adapter when it ends: the tokenizer, the plot and the card."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from lorapass.adapters.folders import has_tokenizer
from lorapass.config.plan import Plan
from lorapass.execution.compiled_model import compiled_of
from lorapass.peft_format.files import CONFIG_FILE, read_config
from lorapass.training.inputs import RunInputs
from lorapass.training.reporting.card_snippet import usage_snippet
from lorapass.training.reporting.model_card import write_model_card
from lorapass.training.run_folder import PLOT_FILE, Metrics, RunFolder, evaluation_name
from lorapass.training.saved_tokenizer import save_tokenizer, tokenizer_to_save
from lorapass.utils.files import replace_file


@dataclass(frozen=True)
class Results:
    """Completes a folder that has its adapter. It is for rank 0 alone."""

    model: nn.Module
    plan: Plan
    inputs: RunInputs
    record: Mapping[str, Any]  # without local paths
    starting_adapter: Path | None
    folder: RunFolder

    def tokenizer(self) -> Any | None:
        """The tokenizer to save, unless the base's own serves."""
        reader = self.inputs.processor or self.inputs.tokenizer
        is_gguf = self.inputs.repository.gguf is not None
        return tokenizer_to_save(reader, self.starting_adapter, is_gguf)

    def publish(self, history: list[Metrics], kept_step: int | None) -> None:
        """Replace any earlier run by this one, and write its other files."""
        with self.folder.reporting_os_errors():
            if self.folder.is_replacing:  # One that a divergence has left must not move in.
                save_tokenizer(self.folder.working, None)
            self.folder.publish()
            save_tokenizer(self.folder.path, self.tokenizer())
        self._write_plot_and_card(history, kept_step)

    def publish_diverged(self, history: list[Metrics], kept_step: int) -> Path:
        """The same for a run that has failed, which replaces no other. Return its folder."""
        if self.folder.is_replacing:
            with self.folder.reporting_os_errors():
                save_tokenizer(self.folder.working, self.tokenizer())
        else:
            self.publish(history, kept_step)
        return self.folder.working

    def _write_plot_and_card(self, history: list[Metrics], kept_step: int | None) -> None:
        # matplotlib would add to the peak memory of every rank.
        from lorapass.training.reporting.loss_plot import loss_plot_png

        folder, decisions = self.folder.path, compiled_of(self.model).decisions
        # A base that comes quantized keeps its own format.
        plan = dataclasses.replace(self.plan, quant=decisions.plan.quant)
        formats = {format.quant for format in decisions.packed.values()}
        record = {**self.record, "base_formats": sorted(formats)}
        plot = loss_plot_png(history, evaluation_name(record))
        usage = usage_snippet(
            self.model,
            record,
            read_config(folder / CONFIG_FILE),
            self.inputs.repository,
            has_tokenizer=has_tokenizer(folder),
        )
        with self.folder.reporting_os_errors():
            replace_file(folder / PLOT_FILE, plot)
            write_model_card(folder, plan, record, history, usage, kept_step)
