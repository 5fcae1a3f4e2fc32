"""Answers a prompt, in the chat format that training uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import TextStreamer

from lorapass.chat.chat_format import ChatFormat
from lorapass.chat.conversations import Message
from lorapass.chat.reasoning import THINKING_MODE
from lorapass.data.limits import ModelLimits
from lorapass.errors import DataError
from lorapass.notices import notice


@dataclass(frozen=True)
class Request:
    """A prompt that is known to fit the model. Making one needs no weights."""

    tokenizer: Any
    token_ids: list[int]
    end_token_ids: list[int]
    max_new_tokens: int

    @classmethod
    def of(
        cls,
        prompt: str,
        tokenizer: Any,
        config: Any,
        max_new_tokens: int,
        thinking: bool | None = None,
    ) -> Self:
        """Tokenize a prompt: as it is for an encoder, and else as a user's message."""
        chat, limits = ChatFormat(tokenizer, config), ModelLimits.of(config)
        is_plain = config.is_encoder_decoder and not tokenizer.chat_template
        try:
            if is_plain:
                ids = tokenizer(prompt, verbose=False)["input_ids"]
            else:
                variables = {} if thinking is None else dict.fromkeys(THINKING_MODE, thinking)
                ids = chat.prompt([Message(role="user", content=prompt)], **variables)
            if not ids:
                raise DataError("it has no tokens")
            limits.check_token(max(ids), tokenizer)
            if limits.positions and limits.has_position_table:
                if len(ids) >= limits.positions + config.is_encoder_decoder:
                    raise DataError(
                        f"its {len(ids)} tokens leave no room for an answer in the model's "
                        f"{limits.positions} positions"
                    )
                taken = 1 if config.is_encoder_decoder else len(ids)
                max_new_tokens = min(max_new_tokens, limits.positions - taken)
        except DataError as error:
            raise DataError(f"PROMPT: {error}") from None
        return cls(tokenizer, ids, [] if is_plain else chat.end_token_ids(), max_new_tokens)


def answer(
    model: Any,
    request: Request,
    temperature: float = 0.0,
    on_text: Callable[[str], object] = lambda text: None,
) -> str:
    """The model's answer, greedy at temperature 0. `on_text` gets each piece as it is made."""
    stated = model.generation_config.eos_token_id
    stated = [stated] if isinstance(stated, int) else stated or []
    end_ids = sorted({*request.end_token_ids, *stated})
    ids = torch.tensor([request.token_ids], device=model.device)
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    streamer = _AnswerStreamer(request.tokenizer, on_text)
    was_training = model.training
    model.eval()
    try:
        # The checkpoint's own sampling settings are overridden: they would hide what was learned.
        output = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=request.max_new_tokens,
            max_length=None,
            do_sample=bool(temperature),
            num_beams=1,
            repetition_penalty=1.0,
            eos_token_id=end_ids or None,
            pad_token_id=end_ids[0] if end_ids else 0,
            use_cache=True,
            streamer=streamer,
            **sampling,
        )
    finally:
        model.train(was_training)
    on_text("\n")
    if int(output[0, -1]) not in end_ids:
        notice(
            f"the answer was cut off after {request.max_new_tokens} tokens: see --max-new-tokens"
        )
    return streamer.text


class _AnswerStreamer(TextStreamer):
    """Collects the answer's text, and hands on each piece as it is made."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.text = ""
        self._on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        # The space between a header and the answer belongs to the template.
        piece = text if self.text else text.lstrip(" ")
        if piece:
            self.text += piece
            self._on_text(piece)
