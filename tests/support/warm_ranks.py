"""Imported once by the process that ranks are forked from, so that each starts in no time."""

import torch.distributed.pipelining  # noqa: F401

import lorapass
import tests.support.fork_safety  # noqa: F401
from lorapass.notices import logger
from tests.support.models import ragged_batch, tiny_model
from tests.support.reference import transformed_pair
from tests.support.strict_passes import refuse_crashed_passes
from tests.support.tracing_speed import shorten_traces

logger.addFilter(refuse_crashed_passes)

lorapass.step(transformed_pair(tiny_model("llama", num_hidden_layers=1))[0], ragged_batch())
shorten_traces()
