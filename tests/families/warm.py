"""Imported once by the process that the sweep's ranks are forked from."""

import gc

import tests.families.measuring
import tests.parallel.warm

tests.families.measuring.measure("mistral", "one")
# A collection in a child would go through, and so copy, all that is here.
gc.freeze()
