"""Where each row's labels begin and end, from which follows what any length would cut."""

from array import array

import numpy as np

from lorapass.data.limits import ModelLimits
from lorapass.data.tokenizing import Tokenized
from lorapass.notices import notice

_LONGEST_DEFAULT = 32_768


class Lengths:
    def __init__(self) -> None:
        self._to_first_label = array("i")
        self._to_last_label = array("i")

    def add(self, row: Tokenized) -> None:
        self._to_first_label.append(row.labels[0] + 1)
        self._to_last_label.append(row.labels[-1] + 1)

    def __len__(self) -> int:
        return len(self._to_first_label)

    def shortest_useful(self) -> int:
        return min(self._to_first_label)

    def skipped(self, max_length: int) -> int:
        return int((np.asarray(self._to_first_label) > max_length).sum())

    def truncated(self, max_length: int) -> int:
        return int((np.asarray(self._to_last_label) > max_length).sum()) - self.skipped(max_length)

    def default(self, limits: ModelLimits) -> int:
        """The usual length or, if that would skip most rows, one that holds half of them whole."""
        usual = limits.max_length(None)
        if 2 * self.skipped(usual) <= len(self):
            return usual
        median = int(np.ceil(np.median(self._to_last_label)))
        raised = min(
            1 << (median - 1).bit_length(), _LONGEST_DEFAULT, limits.positions or _LONGEST_DEFAULT
        )
        if raised > usual:
            notice(
                f"most rows have no answer in their first {usual} tokens, so --max-length is "
                f"{raised}; a smaller --batch-size will save memory"
            )
        return raised
