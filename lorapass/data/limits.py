"""What a model's config allows in its input."""

from dataclasses import dataclass
from typing import Any, Self

from lorapass.errors import DataError
from lorapass.notices import notice


@dataclass(frozen=True)
class ModelLimits:
    """A model's vocabulary size and number of positions, where its config states them."""

    vocabulary: int | None = None
    positions: int | None = None
    has_position_table: bool = False  # if so, a later position is an index out of range

    @classmethod
    def of(cls, config: Any) -> Self:
        config = config.get_text_config()
        names = ("max_position_embeddings", "max_seq_len")
        stated = (getattr(config, name, None) for name in names)
        positions = next((count for count in stated if count and count > 0), None)
        computed = getattr(config, "rope_parameters", None) or getattr(config, "alibi", None)
        return cls(getattr(config, "vocab_size", None), positions, bool(positions and not computed))

    def check_max_length(self, asked: int | None) -> None:
        if asked and self.positions and asked > self.positions:
            problem = f"--max-length {asked} is beyond the model's {self.positions} positions"
            if self.has_position_table:
                raise DataError(f"{problem}: use at most {self.positions}")
            notice(
                f"{problem}; it was not trained on longer texts, and may learn little from them. "
                f"--max-length {self.positions} stays within them"
            )

    def check_token(self, token_id: int, tokenizer: Any) -> None:
        if self.vocabulary is not None and token_id >= self.vocabulary:
            raise DataError(
                f"the token {tokenizer.convert_ids_to_tokens(token_id)!r} has id {token_id}, but "
                f"the model's embedding has only {self.vocabulary} rows: the tokenizer does not "
                "fit the model"
            )
