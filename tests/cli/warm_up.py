"""What the tests' fork server imports, so that its processes start with most of a run paid for."""

import importlib

import torch

import lorapass
from tests.support.models import ragged_batch, tiny_model

for name in (
    *("lorapass.cli.launcher", "lorapass.cli.progress", "lorapass.pretrained"),
    *("lorapass.training.reporting.loss_plot", "lorapass.training.session", "tests.cli.runs"),
    "tests.support.checkpoints",
):
    importlib.import_module(name)

torch.set_num_threads(1)  # A pool of threads would not survive the fork.
lorapass.step(lorapass.transform(tiny_model("llama", num_hidden_layers=1)), ragged_batch())
