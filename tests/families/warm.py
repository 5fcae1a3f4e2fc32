"""Imported once by the process that the sweep's ranks are forked from."""

import tests.families.measuring
import tests.support.warm_ranks
from tests.support.tracing_speed import shorten_traces

tests.families.measuring.measure("mistral", "one")
shorten_traces()
