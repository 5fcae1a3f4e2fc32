"""The adapter and its optimizer's state under PEFT's keys, which no layout changes."""

import json

import safetensors.torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lorapass.adapters.keys import parameters_by_key
from lorapass.adapters.state import load_stored
from lorapass.adapters.stored import StoredAdapter
from lorapass.peft_format.files import CONFIG_FILE, WEIGHTS_FILE, parse_weights
from lorapass.training.checkpoint.checkpoints import Checkpoint
from lorapass.training.ranks import Ranks

OPTIMIZER_FILE = "optimizer.safetensors"


def gather_optimizer_file(model: nn.Module, optimizer: Optimizer, ranks: Ranks) -> bytes:
    """The optimizer's state of all stages as safetensors, whole on rank 0. A collective call.

    Each tensor is under `<key>/<name>`.
    """
    parameters = parameters_by_key(model)
    # Replicas hold equal state, so each key's first holder alone sends it.
    sent_by_others = {key for keys in ranks.gather(list(parameters))[: ranks.rank] for key in keys}
    own: dict[str, Tensor] = {
        f"{key}/{name}": value.cpu()
        for key, parameter in parameters.items()
        if key not in sent_by_others
        for name, value in optimizer.state.get(parameter, {}).items()
    }
    parts = ranks.gather_on_first(own)
    return safetensors.torch.save({key: value for part in parts for key, value in part.items()})


def restore_adapter(checkpoint: Checkpoint, model: nn.Module) -> None:
    """Load the checkpoint's adapter.

    Call it before the optimizer is made: the run may have adapted more than its plan does now.
    """
    weights = parse_weights(checkpoint.files[WEIGHTS_FILE], checkpoint.path / WEIGHTS_FILE)
    stored = StoredAdapter.of(checkpoint.path, json.loads(checkpoint.files[CONFIG_FILE]), *weights)
    load_stored(model, stored, is_resuming=True)


def restore_optimizer(checkpoint: Checkpoint, model: nn.Module, optimizer: Optimizer) -> None:
    """Give this rank's parameters their optimizer state."""
    parameters = parameters_by_key(model)
    for stored_key, value in safetensors.torch.load(checkpoint.files[OPTIMIZER_FILE]).items():
        key, _, name = stored_key.rpartition("/")
        if key in parameters:
            optimizer.state[parameters[key]][name] = value.to(parameters[key].device, copy=True)
