"""The `--device` flag."""

import click

FLAG = "--device "

with_device = click.option(
    "--device",
    default="auto",
    metavar="[auto|cpu|cuda]",
    help="Each rank takes one GPU; cuda:N names it.  [default: cuda if there is a GPU]",
)
