"""`lorapass export` refuses bad input, damages nothing, and measures what it keeps."""

import errno
import re

import gguf
import pytest
import safetensors.torch
from click.testing import CliRunner

import lorapass
from lorapass.cli import main
from tests.export.exporting import refusal, run_export, tuned
from tests.support.checkpoints import SUMS, write_rows
from tests.support.llama_cpp import needs_gguf_tables, tiny_gguf_model, write_gguf


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tuned(tmp_path_factory.mktemp("run"), with_file=False)


@pytest.mark.parametrize(
    ("format", "flags", "cause"),
    [
        ("vllm", ["--merged"], "lorapass merge"),
        ("gguf", ["--dtype", "f16"], "--merged"),
        ("gguf", ["--merged", "--data", "absent.jsonl"], "absent.jsonl"),
        ("onnx", [], "'gguf', 'vllm'"),
    ],
)
def test_bad_flags_are_refused(run, format, flags, cause):
    assert cause in refusal(run.adapter, *flags, format=format)


@pytest.mark.parametrize("format", ["gguf", "vllm"])
def test_a_folder_with_files_stays_as_it_is(run, format):
    before = {path: path.read_bytes() for path in run.adapter.iterdir()}
    result = run_export(run.adapter, run.adapter, format=format)
    assert result.exit_code == 2 and "not empty" in result.stderr
    assert {path: path.read_bytes() for path in run.adapter.iterdir()} == before


def saved_on_gguf(folder, family, type):
    """An adapter that was made on a file with this type."""
    file = write_gguf(folder / "base.gguf", tiny_gguf_model(family), type=type)
    lorapass.save_adapter(lorapass.load(file, lorapass.Plan(rank=2)), folder / "adapter")
    return folder / "adapter"


def test_a_base_that_was_replaced_is_told_of_or_refused(tmp_path):
    adapter, model = saved_on_gguf(tmp_path, "llama", "Q8_0"), tiny_gguf_model("llama")
    assert "not quantized as" not in run_export(adapter, tmp_path / "same").stderr
    write_gguf(tmp_path / "base.gguf", model, type="F16")
    assert "format none, and had q8_0" in run_export(adapter, tmp_path / "other").stderr
    model.model.norm.weight.data += 1
    write_gguf(tmp_path / "base.gguf", model, type="F16")
    assert "another base" in refusal(adapter)


@pytest.mark.slow
def test_vllm_needs_the_checkpoint_of_a_file_that_may_be_part_of_one(tmp_path):
    assert "--model" in refusal(saved_on_gguf(tmp_path, "gemma3", "Q8_0"), format="vllm")


@needs_gguf_tables
def test_a_full_disk_leaves_nothing(run, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", fail)
    assert "No space left" in refusal(run.adapter, "--merged")


@needs_gguf_tables
def test_a_weight_beyond_f16_is_refused(tmp_path):
    file = tuned(tmp_path, with_file=False).adapter / "adapter_model.safetensors"
    tensors = safetensors.torch.load_file(file)
    safetensors.torch.save_file({key: 1e4 * each for key, each in tensors.items()}, file)
    assert "cannot hold" in refusal(file.parent, "--merged")


@pytest.mark.slow
def test_a_run_on_a_gguf_file_keeps_its_gain_and_its_system_prompt(tmp_path):
    base = write_gguf(tmp_path / "base.gguf", tiny_gguf_model("llama", num_hidden_layers=1))
    rows = write_rows(tmp_path / "rows.jsonl", [{"system": "Be brief.", **row} for row in SUMS])
    train = ["train", "--model", base, "--data", rows, "--out", tmp_path / "run", "--steps", 8]
    assert CliRunner().invoke(main, [*map(str, train), "--lr", "3e-3"]).exit_code == 0
    merged = run_export(tmp_path / "run", tmp_path / "merged", "--merged", "--data", rows)
    assert 'SYSTEM """Be brief."""' in (tmp_path / "merged" / "Modelfile").read_text()
    assert 97 < float(re.search(r"keeps ([\d.]+)%", merged.stdout)[1]) < 103
    # Training had NF4 in place of the file's F16, and only the merged file has that too.
    alone = run_export(tmp_path / "run", tmp_path / "alone", "--data", rows)
    losses = [re.search(r"exported_loss (\S+)", each.stdout)[1] for each in (merged, alone)]
    assert losses[0] != losses[1]
    other = write_gguf(
        tmp_path / "other.gguf",
        tiny_gguf_model("llama", num_hidden_layers=1, initializer_range=0.1),
    )
    assert "another base" in refusal(tmp_path / "run", "--model", other)
