"""Answers prompts, in the chat format that training uses."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TextStreamer

from lorapass.chat.chat_format import ChatFormat
from lorapass.chat.conversations import Continuation, Conversation, SystemPrompt
from lorapass.chat.images import NO_IMAGES, RowImages, with_image_tensors, with_row_images
from lorapass.chat.reasoning import THINKING_MODE
from lorapass.data.image_sources import ImageSpool
from lorapass.data.limits import ModelLimits
from lorapass.errors import DataError


@dataclass(frozen=True)
class Sampling:
    """How each token is picked. A temperature of 0 is greedy, and a `top_k` of 0 keeps all."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


class Request(NamedTuple):
    """A prompt that is known to fit the model, and the room that its answer has."""

    token_ids: list[int]
    max_new_tokens: int
    images: RowImages = NO_IMAGES


class Answerer:
    """Makes requests of conversations, which needs no weights, and has a model answer them.

    `thinking` is the chat template's mode, and `day` the date that it prints. For prompts with
    images, the `tokenizer` is the model's processor.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_new_tokens: int,
        sampling: Sampling | None = None,
        *,
        system: SystemPrompt | None = None,
        thinking: bool | None = None,
        day: str | None = None,
    ) -> None:
        self.model, self._system, self._spool = model, system or SystemPrompt(""), ImageSpool()
        self._max_new_tokens, self._sampling = max_new_tokens, sampling or Sampling()
        configs = model.config, model.generation_config
        self._chat = ChatFormat(tokenizer, *configs, day=day, system=system)
        self._tokenizer = tokenizer = self._chat.tokenizer
        self._limits = ModelLimits.of(model.config)
        self._variables = {} if thinking is None else dict.fromkeys(THINKING_MODE, thinking)
        self._has_encoder = bool(model.config.is_encoder_decoder)
        self.takes_plain_prompts = self._has_encoder and not tokenizer.chat_template
        stated = model.generation_config.eos_token_id
        stated = [stated] if isinstance(stated, int) else stated or []
        of_template = [] if self.takes_plain_prompts else self._chat.end_token_ids()
        self.end_token_ids = sorted({*of_template, *stated})

    def prompt_tokens(self, row: Conversation | Continuation) -> list[int]:
        """The prompt's tokens: its plain text for an encoder, and else in the chat format."""
        if self.takes_plain_prompts and not getattr(row, "images", ()):
            return list(self._tokenizer(self._plain_text(row), verbose=False)["input_ids"])
        if isinstance(row, Conversation):
            row = dataclasses.replace(row, variables=row.variables | self._variables)
        return self._chat.prompt(row)

    def request(self, row: Conversation | Continuation) -> Request:
        """The request for a prompt. One that leaves no room for an answer is refused."""
        images = self._spool.keep(row.images if isinstance(row, Conversation) else ())
        request = self.request_of(self.prompt_tokens(row))
        return request._replace(images=self._chat.row_images(images))

    def request_of(self, token_ids: list[int]) -> Request:
        self._limits.check_prompt(token_ids, self._tokenizer, answer=not self._has_encoder)
        taken = 1 if self._has_encoder else len(token_ids)
        return Request(token_ids, self._limits.room_after(taken, self._max_new_tokens))

    def answers(self, requests: Sequence[Request]) -> list[list[int]]:
        """The tokens of each answer, with its end token if it has reached one."""
        found: dict[int, list[int]] = {}
        for rows in rows_with_equal_room(requests):
            found.update(zip(rows, self.generate([requests[row] for row in rows])[0], strict=True))
        return [found[row] for row in range(len(requests))]

    def stream(
        self, request: Request, on_text: Callable[[str], object], **arguments: Any
    ) -> tuple[list[int], Any]:
        """As `generate`, for one answer. `on_text` gets each piece of it as it is made."""
        streamer = _AnswerStreamer(self._tokenizer, self.end_token_ids, on_text)
        (answer,), output = self.generate([request], streamer=streamer, **arguments)
        return answer, output

    def generate(
        self, requests: Sequence[Request], **arguments: Any
    ) -> tuple[list[list[int]], Any]:
        """The answers to requests with equal room, and the output of the call that made them."""
        pad_id = next(iter(self.end_token_ids), 0)
        ids, mask = _padded(requests, pad_id, "right" if self._has_encoder else "left")
        sampling = dataclasses.asdict(self._sampling) | {"min_p": None, "typical_p": 1.0}
        sampling = sampling if self._sampling.temperature else {}
        images = [request.images for request in requests]
        prompts = with_row_images({"input_ids": ids.to(self.model.device)}, images)
        # The checkpoint's own sampling settings are overridden: they would hide what was learned.
        output = self.model.generate(
            **with_image_tensors(prompts),
            attention_mask=mask.to(self.model.device),
            max_new_tokens=requests[0].max_new_tokens,
            max_length=None,
            do_sample=bool(sampling),
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=self.end_token_ids or None,
            pad_token_id=pad_id,
            use_cache=True,
            **{"return_dict_in_generate": False} | sampling | arguments,
        )
        sequences = output if isinstance(output, Tensor) else output.sequences
        new = sequences[:, 1 if self._has_encoder else ids.shape[1] :]
        return list(map(self._up_to_its_end, new.tolist())), output

    def has_ended(self, answer: Sequence[int]) -> bool:
        return answer[-1] in self.end_token_ids

    def text_of(self, answer: Sequence[int]) -> str:
        words = answer[: len(answer) - self.has_ended(answer)]
        # The space between a header and the answer belongs to the template.
        return str(self._tokenizer.decode(words, skip_special_tokens=True)).lstrip(" ")

    def _plain_text(self, row: Conversation | Continuation) -> str:
        if isinstance(row, Continuation):
            return row.prompt
        first, *others = self._system.given_to(row).messages
        if others:
            raise DataError("it has a system prompt or turns, but the model takes one plain text")
        return first["content"]

    def _up_to_its_end(self, tokens: list[int]) -> list[int]:
        ends = (place for place, token in enumerate(tokens, 1) if token in self.end_token_ids)
        return tokens[: next(ends, None)]


def rows_with_equal_room(requests: Sequence[Request]) -> Iterator[list[int]]:
    """The requests that can share a call, as the call has one limit for its answers."""
    for room in sorted({request.max_new_tokens for request in requests}):
        yield [row for row, request in enumerate(requests) if request.max_new_tokens == room]


def _padded(requests: Sequence[Request], pad_id: int, side: str) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(request.token_ids) for request in requests]
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(rows, True, pad_id, side), pad(list(map(torch.ones_like, rows)), True, 0, side)


class _AnswerStreamer(TextStreamer):
    """Hands on each piece of the answer's text as it is made."""

    def __init__(
        self, tokenizer: Any, end_token_ids: list[int], on_text: Callable[[str], object]
    ) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._end_token_ids, self._on_text, self._has_begun = end_token_ids, on_text, False

    def put(self, value: Tensor) -> None:
        # Not every tokenizer calls its end tokens special.
        if self.next_tokens_are_prompt or int(value.flatten()[-1]) not in self._end_token_ids:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if piece := text if self._has_begun else text.lstrip(" "):
            self._has_begun = True
            self._on_text(piece)
