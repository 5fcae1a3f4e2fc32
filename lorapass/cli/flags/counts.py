"""The type of the flags that count rows or tokens."""

import click

from lorapass.training.settings import MAX_COUNT

COUNT = click.IntRange(1, MAX_COUNT)
