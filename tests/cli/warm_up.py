"""What the tests' fork server imports, so that its processes start with most of a run paid for."""

import importlib

import lorapass
import tests.support.fork_safety  # noqa: F401
from tests.support.models import ragged_batch, tiny_model

for name in (
    *("lorapass.cli.launcher", "lorapass.cli.progress", "lorapass.pretrained"),
    *("lorapass.training.reporting.loss_plot", "lorapass.training.session", "tests.cli.runs"),
    "tests.support.checkpoints",
):
    importlib.import_module(name)

lorapass.step(lorapass.transform(tiny_model("llama", num_hidden_layers=1)), ragged_batch())
