"""A base model with its adapter, opened in two steps so that bad input is refused in between."""

import functools
from pathlib import Path
from typing import Any

import torch

from lorapass.adapters.folders import tokenizer_of
from lorapass.adapters.state import load_stored
from lorapass.adapters.stored import StoredAdapter
from lorapass.api.load import PretrainedSource
from lorapass.capture.towers import tower_paths
from lorapass.cli.flags.device import FLAG
from lorapass.cli.terminal import say
from lorapass.config.plan import Plan
from lorapass.distributed.devices import choose_device
from lorapass.errors import DataError, ModelError
from lorapass.execution import describe
from lorapass.pretrained import open_pretrained
from lorapass.pretrained.processor import open_processor, reads_images


class OpenedModel:
    """The tokenizer and the model, which has no weights until `load`.

    With `images`, and a model that reads them, `tokenizer` is its processor.
    """

    def __init__(
        self,
        name: str,
        adapter: Path | None,
        plan: Plan,
        device: str,
        allow_other_base: bool,
        images: bool = False,
        image_settings: str | None = None,
    ) -> None:
        chosen = choose_device(device, flag=FLAG)
        self._stored = stored = StoredAdapter.read(adapter, allow_other_base) if adapter else None
        self._reopen = functools.partial(OpenedModel, name, adapter, plan, device, allow_other_base)
        self._image_settings = image_settings
        self.takes_images = images and reads_images(open_pretrained(name))
        self._source = source = PretrainedSource(name, chosen, self.takes_images or None)
        self.tokenizer = tokenizer_of(source.pretrained, adapter)
        if self.takes_images:
            self.tokenizer = open_processor(source.pretrained, self.tokenizer, image_settings)
        self._decisions = source.prepare_for(stored, plan) if stored else source.prepare(plan, None)
        self.model: Any = source.model
        if not self.model.can_generate():
            raise ModelError(
                f"model {name!r} is a {type(self.model).__name__}, which writes no text"
            )

    def for_images(self) -> "OpenedModel":
        """This loaded model with its processor. One that came without its tower is loaded again."""
        if not reads_images(self._source.pretrained):
            raise DataError("the model reads no images")
        if not tower_paths(self.model):
            whole = self._reopen(images=True, image_settings=self._image_settings)
            whole.load()
            return whole
        self.tokenizer = open_processor(
            self._source.pretrained, self.tokenizer, self._image_settings
        )
        self.takes_images = True
        return self

    def load(self) -> None:
        """Read the weights, and seed the sampling."""
        self._source.compile(self._decisions)
        if self._stored is not None:
            load_stored(self.model, self._stored)
        say(describe.describe(self.model.eval()))
        torch.manual_seed(self._decisions.plan.seed)
