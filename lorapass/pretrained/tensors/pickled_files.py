"""The `pytorch_model.bin` files from which transformers has loaded a model, to compare it with."""

from collections.abc import KeysView

from torch import Tensor
from transformers.modeling_utils import load_state_dict

from lorapass.pretrained.repository import Repository
from lorapass.pretrained.tensors.safetensors_files import PICKLE_FILE, PICKLE_INDEX_FILE, read_index


class PickledFiles:
    """A model's pickled weights, read as transformers does: tensors only, and no code.

    Without files it is empty.
    """

    def __init__(self, repository: Repository) -> None:
        index = repository.fetch(PICKLE_INDEX_FILE)
        names = set(read_index(index).values()) if index else {PICKLE_FILE}
        self._tensors: dict[str, Tensor] = {}
        for path in filter(None, map(repository.fetch, names)):
            self._tensors |= load_state_dict(str(path), weights_only=True)

    @property
    def keys(self) -> KeysView[str]:
        return self._tensors.keys()

    def describe(self, key: str) -> Tensor:
        return self._tensors[key].to("meta")

    def read(self, key: str) -> Tensor:
        return self._tensors[key]
