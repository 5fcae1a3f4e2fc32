import pytest
from click.testing import CliRunner

import lorapass
from lorapass.cli import main
from lorapass.notices import notice
from tests.checkpoints import save_checkpoint, write_rows


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return save_checkpoint(folder, num_hidden_layers=1, tie_word_embeddings=False)


@pytest.fixture(scope="session")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl")


@pytest.fixture(scope="session")
def cli():
    def invoke(*arguments):
        notice.cache_clear()
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return invoke


@pytest.fixture
def without_weights(monkeypatch):
    monkeypatch.setitem(vars(lorapass), "load", lambda *_: pytest.fail("the weights were loaded"))
