"""The layout of `--help`: an example first, and the flags under headings."""

import dataclasses

import click

from lorapass.data.options import DataOptions, flag_of

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = {
    "train": f"lorapass train --model {_MODEL} --data rows.csv --out run",
    "generate": 'lorapass generate --adapter run "Who are you?"',
    "chat": "lorapass chat --adapter run",
    "evaluate": "lorapass evaluate --adapter run --data test.csv",
    "preview": f"lorapass preview rows.csv --model {_MODEL} --rows 3",
    "merge": "lorapass merge --adapter run --out merged",
    "export": "lorapass export --adapter run --format gguf --out served",
    "inspect": f"lorapass inspect {_MODEL} --data rows.csv --gpu t4",
    "plan": f"lorapass plan {_MODEL} --ranks 2 --gpu h100 > plan.toml",
    "verify": f"lorapass verify {_MODEL} --tp 2",
}

# The headings in their order, with their flags. A flag that is not here is shown under `OTHER`.
_HEADINGS = {
    "Model, data and job": "--model --revision --adapter --allow-other-base --data --prompts "
    "--image --image-settings --config --plan",
    "Output": "--out --overwrite --format --merged --original --dtype --json --rows --color "
    "--graph --diff --dot --unfolded --every-layer --html",
    "Checks": "--shrink --each-pass",
    "Batches and length": "--steps --epochs --batch-size --max-length --images --seed",
    "Optimizer": "--lr --lr-schedule --warmup --weight-decay --max-grad-norm --loraplus-ratio",
    "Validation and logging": "--eval-data --eval-fraction --eval-every --keep-best --patience "
    "--sample-prompts --log-to --tensorboard",
    "Checkpoints": "--save-every --keep-checkpoints --resume --retune",
    "Machine": "--device --ranks --gpu --memory --link --network --measure",
    "Adapter": "--rank --alpha --dropout --targets --exclude --rslora --dora --rank-pattern "
    "--alpha-pattern --target-parameters --train-modules",
    "Quantization and arithmetic": "--quant --double-quant --block-size --keep-experts "
    "--precision --int8-backward",
    "Preferences and rewards": "--objective --beta --desirable-weight --undesirable-weight "
    "--reward --generations",
    "Answers": "--system --max-new-tokens --temperature --top-p --top-k --thinking",
    "Reading the data": " ".join(flag_of(field.name) for field in dataclasses.fields(DataOptions)),
    "Memory and parallelism": "--recompute --microbatches --dp --tp --sp --mc2 --pp --cuts "
    "--schedule --timeout",
}
OTHER = "Other options"


class HelpfulContext(click.Context):
    """Gives its command's help that layout."""

    def get_help(self) -> str:
        command, page = self.command, self.make_formatter()
        command.format_usage(self, page)
        is_main = isinstance(command, click.Group)
        names = ("train", "chat", "merge") if is_main else (str(command.name),)
        if examples := [EXAMPLES[name] for name in names if name in EXAMPLES]:
            with page.section("Example"):
                # Not wrapped, so that a line can be copied.
                page.write("".join(f"  {line}\n" for line in examples))
        command.format_help_text(self, page)
        if isinstance(command, click.Group):
            command.format_commands(self, page)
        for heading, records in self._sections().items():
            with page.section(heading):
                page.write_dl(records)
        return page.getvalue().rstrip("\n")

    def _sections(self) -> dict[str, list[tuple[str, str]]]:
        """The help of each flag that the command shows, by heading."""
        options = [each for each in self.command.get_params(self) if isinstance(each, click.Option)]
        left = {each.opts[0]: record for each in options if (record := each.get_help_record(self))}
        sections = {
            heading: [left.pop(flag) for flag in flags.split() if flag in left]
            for heading, flags in _HEADINGS.items()
        }
        sections[OTHER] = list(left.values())
        return {heading: records for heading, records in sections.items() if records}
