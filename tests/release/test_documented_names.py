"""The names, arguments and flags that the docs of release 1231028 offer. More may be added."""

import dataclasses
import inspect
import pkgutil

import pytest

import lorapass
from lorapass.cli import main

# Those before `*` may be given by position, and those with `=` may be left out.
SIGNATURES = {
    "transform": "model plan= * example=",
    "load": "name_or_folder plan= * vocab_size= device=",
    "step": "model batch",
    "evaluate": "model batch",
    "clip_grad_norm_": "model max_norm",
    "adapter_state": "model grads=",
    "save_adapter": "model folder",
    "load_adapter": "model folder",
    "parameter_groups": "model lr loraplus_ratio",
    "inspect": "model_or_name plan= * example= batch_shape= hardware= memory= every_layer=",
    "find_plan": "model_or_name plan= * ranks memory= batch_shape= hardware= fixed= example=",
    "settings_that_fit": "model_or_name plan batch_shape memory hardware=",
    "Hardware": "gpu= link= network= measured=",
    "verify": "model_or_name plan= * shrink= batch= device=",
    "backend": "model plan= * example=",
    "merge": "model dtype=",
    "Plan.from_peft": "config",
    "analysis.report.Report.to_dict": "self",
    "analysis.report.Report.graph_text": "self name=",
    "analysis.report.Report.graph_diff": "self name=",
    "analysis.report.Report.to_dot": "self name= * fold=",
    "analysis.report.Report.to_html": "self",
    "data.batches.training_batches": "examples batch_size seed",
    "data.examples.load_examples": "path tokenizer config max_length= options=",
    "training.schedule.learning_rate": "step steps peak",
}
PLAN_DEFAULTS = {
    "rank": 16,
    "alpha": 32,
    "dropout": 0,
    "targets": "all-linear",
    "exclude": (),
    "target_parameters": (),
    "keep_experts": False,
    "seed": 0,
    "quant": "nf4",
    "double_quant": True,
    "block_size": 64,
    "precision": "auto",
    "int8_backward": "auto",
    "recompute": "auto",
    "tp": 1,
    "sp": False,
    "mc2": "auto",
    "pp": 1,
    "schedule": "1f1b",
    "cuts": (),
    "dp": 1,
    "microbatches": 1,
    "rslora": False,
    "dora": False,
    "train_modules": (),
    "rank_pattern": {},
    "alpha_pattern": {},
}
DATA_OPTIONS = (
    "messages-column prompt-column input-column completion-column system-column text-column "
    "subset split eval-split encoding text-rows skip-broken-rows"
)

_PLAN = " ".join(name.replace("_", "-") for name in PLAN_DEFAULTS)
_PLAN += " plan no-double-quant no-sp no-rslora no-dora no-keep-experts"
_BASE = "quant double-quant no-double-quant block-size"
_COSTS = "batch-size max-length memory gpu link network measure"
FLAGS = {
    "train": "model data out overwrite steps epochs batch-size max-length lr loraplus-ratio "
    "lr-schedule warmup weight-decay max-grad-norm eval-data eval-every save-every "
    f"keep-checkpoints resume retune tensorboard timeout device {DATA_OPTIONS} {_PLAN}",
    "generate": f"model adapter max-new-tokens temperature device precision seed {_BASE}",
    "inspect": f"json graph diff dot unfolded html every-layer {_COSTS} {_PLAN}",
    "merge": f"model adapter out original dtype device {_BASE}",
    "preview": f"model json rows max-length color no-color {DATA_OPTIONS}",
    "plan": f"ranks {_COSTS} {_PLAN}",
    "verify": f"shrink no-shrink json device {_PLAN}",
}


def named(name):
    """What the package itself offers wins over a module of the same name."""
    first, _, rest = name.partition(".")
    if first not in lorapass.__all__:
        return pkgutil.resolve_name(f"lorapass.{name}")
    return getattr(getattr(lorapass, first), rest) if rest else getattr(lorapass, first)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_its_arguments(name):
    signature = inspect.signature(named(name))
    positional, _, keywords = (part.split() for part in SIGNATURES[name].partition("*"))
    every = {word.rstrip("="): word for word in positional + keywords}
    signature.bind(**every)
    signature.bind(**{argument: word for argument, word in every.items() if argument == word})
    by_position = signature.bind_partial(*positional).arguments
    assert by_position == {word.rstrip("="): word for word in positional}


def test_a_plan_keeps_its_fields_and_defaults():
    assert dataclasses.asdict(lorapass.Plan()).items() >= PLAN_DEFAULTS.items()
    with pytest.raises(lorapass.LorapassError):
        lorapass.Plan(rank=0)


def test_data_options_keep_their_fields():
    fields = {field.name for field in dataclasses.fields(named("data.options.DataOptions"))}
    assert fields >= set(DATA_OPTIONS.replace("-", "_").split())


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_takes_its_flags(command):
    offered = {flag for p in main.commands[command].params for flag in p.opts + p.secondary_opts}
    assert {f"--{flag}" for flag in FLAGS[command].split()} - offered == set()
