import logging.handlers
import os

import pytest
import torch

# Triton reads this when it is imported, which lorapass's ops do by way of Dynamo.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from lorapass.notices import forget_notices, logger
from tests.support.strict_passes import refuse_crashed_passes
from tests.support.tracing_speed import shorten_traces

logger.addFilter(refuse_crashed_passes)

# pytest's log capture would switch on Dynamo's structured logs, which slow each trace.
logging.getLogger("torch.__trace").addHandler = lambda handler: None

# Each of TRL's trainers would report to the Hub.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--update-expected", action="store_true", help="write tests/passes/expected/ anew"
    )


def pytest_collection_finish():
    shorten_traces()


@pytest.fixture
def notices():
    """A function that gives the notices so far, also those that an earlier test has seen."""
    forget_notices()
    handler = logging.handlers.BufferingHandler(10_000)
    logger.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    logger.removeHandler(handler)
