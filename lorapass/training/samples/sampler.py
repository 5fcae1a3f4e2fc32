"""Answers a run's sample prompts, as `generate` would with the adapter of that step."""

from collections.abc import Callable
from typing import Any

from lorapass.api.generate import Answerer, Request
from lorapass.chat.conversations import SystemPrompt
from lorapass.execution.compiled_model import compiled_of
from lorapass.notices import notice
from lorapass.runtime.random.generators import keeping_random_states
from lorapass.training.inputs import RunInputs
from lorapass.training.objective_settings import DEFAULT_NEW_TOKENS
from lorapass.training.samples.pipeline import next_token
from lorapass.training.samples.prompts import SamplePrompts
from lorapass.training.settings import TrainingSettings


class Sampler:
    """Answers greedily, on all ranks together."""

    def __init__(
        self, model: Any, prompts: SamplePrompts, settings: TrainingSettings, inputs: RunInputs
    ) -> None:
        system = inputs.examples.system_prompt
        self._answerer = Answerer(
            model,
            inputs.processor or inputs.tokenizer,
            settings.sample_tokens or settings.max_new_tokens or DEFAULT_NEW_TOKENS,
            system=None if system is None else SystemPrompt(system),
            day=settings.data_options.template_date,
        )
        self._texts = [prompt.text for _, prompt in prompts]
        self._requests = [self._answerer.request(prompt.request) for _, prompt in prompts]
        self._is_pipeline = compiled_of(model).decisions.plan.pp > 1
        self._batch_size = 1 if self._is_pipeline else settings.batch_size
        if self._is_pipeline:
            notice(
                "a pipeline keeps no cache, so --sample-prompts reads a whole answer again for "
                "each of its tokens: give few prompts, or a low --max-new-tokens"
            )

    def answers(self, is_stopped: Callable[[], bool]) -> list[dict[str, str]] | None:
        """Each `prompt` with its `answer`, or None if it `is_stopped` before the last."""
        answers: list[list[int]] = []
        with keeping_random_states():
            for first in range(0, len(self._requests), self._batch_size):
                if is_stopped():
                    return None
                requests = self._requests[first : first + self._batch_size]
                if self._is_pipeline:
                    answers += map(self._answer_through_stages, requests)
                else:
                    answers += self._answerer.answers(requests)
        return [
            {"prompt": text, "answer": self._answerer.text_of(answer)}
            for text, answer in zip(self._texts, answers, strict=True)
        ]

    def _answer_through_stages(self, request: Request) -> list[int]:
        answer: list[int] = []
        for _ in range(request.max_new_tokens):
            answer.append(next_token(self._answerer.model, request.token_ids + answer))
            if self._answerer.has_ended(answer):
                break
        return answer
