"""A tokenizer's chat template, or the default one, and the way that it ends an answer."""

import functools
import re
from typing import Any

from lorapass.data.conversations import Conversation, Message
from lorapass.errors import DataError, ModelError
from lorapass.notices import notice

DEFAULT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Stands in for an answer, to learn where the template puts it.
PLACEHOLDER = "LORAPASS0ANSWER0PLACEHOLDER"

_REQUEST = Message(role="user", content="?")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.values()
        specials = {token.content for token in added if token.special}
        specials.update(tokenizer.all_special_tokens)
        self.special_tokens = sorted(filter(str.strip, specials), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, self.special_tokens)) or "(?!)")
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self.bos: str = tokenizer.bos_token if adds_bos else ""

    def write(self, row: Conversation, add_generation_prompt: bool = False) -> str:
        source, prefix = None, ""
        if not self._tokenizer.chat_template:
            notice(
                "the tokenizer has no chat template; using 'User: ...' and "
                f"'Assistant: ...{self.eos}'"
            )
            source, prefix = DEFAULT_TEMPLATE, self.bos
        try:
            text: str = self._tokenizer.apply_chat_template(
                row.messages,
                tools=row.tools or None,
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"the model's chat template refuses it: {error}") from None
        return prefix + text

    @functools.cached_property
    def eos(self) -> str:
        if not self._tokenizer.eos_token:
            raise ModelError("the tokenizer has no eos_token, so the model cannot learn to stop")
        return str(self._tokenizer.eos_token)

    @functools.cached_property
    def closing(self) -> str:
        """What the template writes after a last answer, up to its end token; or nothing."""
        exchange = Conversation([_REQUEST, Message(role="assistant", content=PLACEHOLDER)])
        tail = self.write(exchange).partition(PLACEHOLDER)[2]
        token = self.special.search(tail)
        return tail[: token.end()] if token else ""

    @functools.cached_property
    def header(self) -> str:
        """What asking for an answer adds to the text; or nothing."""
        plain, prompt = (self.write(Conversation([_REQUEST]), asks) for asks in (False, True))
        return prompt[len(plain) :] if prompt.startswith(plain) else ""

    def end_of_closing(self, text: str, answer_end: int) -> int | None:
        """Where the end token that follows an answer stops, if the template wrote one."""
        if self.closing and text.startswith(self.closing, answer_end):
            return answer_end + len(self.closing)
        # Some templates close the last answer and the earlier ones differently.
        token = self.special.search(text, answer_end)
        if token is None or text[answer_end : token.start()].strip():
            return None
        return token.end() if self.closing or token.group() == self._tokenizer.eos_token else None
