"""The prompts that a run answers. Reading them needs no torch, and checking them no weights."""

import dataclasses

from lorapass.chat.chat_format import ChatFormat
from lorapass.chat.conversations import SystemPrompt
from lorapass.data.limits import ModelLimits
from lorapass.data.locations import RowLocation, Tally, within
from lorapass.data.named_columns import options_fitted_to
from lorapass.data.prompts import read_prompts
from lorapass.data.row_kinds import Prompt, images_of
from lorapass.training.inputs import RunInputs
from lorapass.training.settings import TrainingSettings

SamplePrompts = list[tuple[RowLocation, Prompt]]


def read_sample_prompts(settings: TrainingSettings) -> SamplePrompts:
    """Each row's prompt. The flags that choose rows of the training data do not apply."""
    if (path := settings.sample_prompts) is None:
        return []
    options = dataclasses.replace(settings.data_options, split=None, subset=None, text_rows=None)
    tally = Tally()
    prompts = list(read_prompts(path, options_fitted_to(path, options), tally))
    tally.report()
    return prompts


def check_sample_prompts(
    prompts: SamplePrompts, settings: TrainingSettings, inputs: RunInputs
) -> None:
    """Refuse a prompt that the run's model cannot answer."""
    chat = ChatFormat(
        inputs.processor or inputs.tokenizer,
        *inputs.configs,
        day=settings.data_options.template_date,
        system=SystemPrompt(inputs.examples.system_prompt or ""),
    )
    limits = ModelLimits.of(inputs.configs[0])
    for location, prompt in prompts:
        if inputs.processor is None and images_of(prompt):
            raise location.error(
                "it has an image, but --sample-prompts may have those only if --data has some"
            )
        with within(location):
            limits.check_prompt(chat.prompt(prompt.request), chat.tokenizer)
