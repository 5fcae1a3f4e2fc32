"""`lorapass export`: write an adapter in the form that llama.cpp, Ollama or vLLM serves."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lorapass.cli.flags.counts import COUNT
from lorapass.cli.flags.data import with_data_options
from lorapass.cli.terminal import say, write_result
from lorapass.cli.using.base_plan import base_plan
from lorapass.cli.using.flags import ModelFlags, with_model_flags
from lorapass.cli.using.kept_gain import KeptGain
from lorapass.cli.using.measured_rows import MeasuredRows
from lorapass.data.options import DataOptions
from lorapass.errors import DataError
from lorapass.notices import notice

if TYPE_CHECKING:
    from lorapass.export.merged_source import MergedSource


@click.command()
@click.option(
    "--format",
    required=True,
    type=click.Choice(["gguf", "vllm"]),
    help="gguf is for llama.cpp and, with --merged, for Ollama.",
)
@click.option(
    "--out",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="A new or empty folder.",
)
@click.option("--merged", is_flag=True, help="Write the whole model, and Ollama's Modelfile.")
@click.option(
    "--dtype",
    type=click.Choice(["f16", "q8_0"], case_sensitive=False),
    help="That of the merged weights. q8_0 has half the size.  [default: f16]",
)
@click.option(
    "--data",
    multiple=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="Held-out rows, on which to measure how much of the gain in loss the export keeps.",
)
@click.option(
    "--max-length",
    type=COUNT,
    metavar="TOKENS",
    help="Cut each row of --data to so many tokens.  [default: rows stay whole]",
)
@with_model_flags
@with_data_options
def export(
    format: str,
    out: Path,
    merged: bool,
    dtype: str | None,
    data: tuple[Path, ...],
    max_length: int | None,
    model_flags: ModelFlags,
    data_options: DataOptions,
) -> None:
    """Write an adapter for llama.cpp or vLLM, or a merged model for llama.cpp and Ollama."""
    if (adapter := model_flags.adapter) is None:
        raise click.UsageError("Missing option '--adapter'.")
    if merged and format != "gguf":
        raise click.UsageError("vLLM serves a merged model from `lorapass merge --no-original`.")
    if dtype and not merged:
        raise click.UsageError("--dtype is for --merged. An adapter is written in fp32.")
    if not data and (max_length or data_options != DataOptions()):
        raise click.UsageError("--max-length and the flags for reading data need --data.")
    plan = base_plan(adapter, model_flags.plan_flags)
    rows = MeasuredRows(data, data_options, max_length) if data else None
    if merged and rows and rows.has_images:
        raise DataError("--data has images, but a merged file holds only the language model")

    from lorapass.adapters.stored import StoredAdapter
    from lorapass.api.load import PretrainedSource
    from lorapass.cli.flags.device import FLAG
    from lorapass.distributed.devices import choose_device
    from lorapass.export.gguf.merged_file import MODEL_FILE
    from lorapass.export.merged_source import MergedSource
    from lorapass.export.new_folder import new_folder

    device = choose_device(model_flags.device, flag=FLAG)
    with new_folder(out) as draft:
        stored = StoredAdapter.read(adapter, model_flags.allow_other_base)
        source = MergedSource(PretrainedSource(model_flags.model, device), stored, plan)
        source.check_base()
        gain = KeptGain(model_flags, rows) if rows else None
        if merged:
            commands = _write_merged(draft, out, source, dtype or "f16", model_flags)
        else:
            commands = _write_adapter(draft, out, source, format)
    if format == "vllm" and model_flags.image_settings:
        commands[0] += ["--mm-processor-kwargs", model_flags.image_settings]
    if model_flags.system and model_flags.system.text.strip():
        holder = "only the Modelfile" if merged else "no file of the export"
        notice(f"{holder} holds the system prompt: other runtimes need it in each request")
    say("To serve it:\n" + "\n".join(f"  {shlex.join(map(str, each))}" for each in commands))
    write_result(f"Wrote the {'merged model' if merged else 'adapter'} to {out}\n")
    if gain:
        write_result(gain.report(out / MODEL_FILE if merged else None))


def _write_merged(
    draft: Path, out: Path, source: "MergedSource", dtype: str, flags: ModelFlags
) -> list[list[object]]:
    """Write the files, and return the commands that serve them from `out`."""
    from gguf import GGMLQuantizationType

    from lorapass.export.gguf.merged_file import MODEL_FILE, MODELFILE, write_merged_file

    system = flags.system.text if flags.system else None
    write_merged_file(draft, source, GGMLQuantizationType[dtype.upper()], system)
    return [
        ["llama-server", "-m", out / MODEL_FILE],
        ["ollama", "create", "tuned", "-f", out / MODELFILE],
    ]


def _write_adapter(
    draft: Path, out: Path, source: "MergedSource", format: str
) -> list[list[object]]:
    """Write the files, and return the command that serves them from `out`."""
    from lorapass.export.chat_files import TEMPLATE_FILE, write_own_template
    from lorapass.export.gguf.adapter_file import ADAPTER_FILE, write_adapter_file
    from lorapass.export.vllm import write_vllm_adapter

    pretrained = source.checkpoint.pretrained
    command: list[object]
    if format == "gguf":
        write_adapter_file(draft, source)
        base = pretrained.gguf.path if pretrained.gguf else "BASE.gguf"
        command = ["llama-server", "-m", base, "--lora", out / ADAPTER_FILE]
        template_flag = "--chat-template-file"
    else:
        flags = write_vllm_adapter(draft, source)
        base = "BASE" if pretrained.gguf else pretrained.name
        command = ["vllm", "serve", base, *flags, "--lora-modules", f"tuned={out}"]
        if not pretrained.gguf and pretrained.repository.revision:
            command += ["--revision", pretrained.repository.revision]
        template_flag = "--chat-template"
    if write_own_template(draft, source):
        command += [template_flag, out / TEMPLATE_FILE]
    return [command]
