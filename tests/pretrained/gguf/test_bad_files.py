"""A GGUF file that is damaged, or that says what we cannot confirm, is refused with the cause."""

import contextlib
import random
import struct

import gguf
import numpy as np
import pytest

from lorapass.errors import ModelError
from lorapass.export.gguf.model_file import write_model
from lorapass.pretrained import open_pretrained
from lorapass.pretrained.gguf import requirement
from lorapass.pretrained.gguf.header import read_header
from tests.support.checkpoints import tiny_tokenizer
from tests.support.llama_cpp import tiny_gguf_model, write_gguf

QUERY = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    model = tiny_gguf_model("llama", num_hidden_layers=1)
    return write_gguf(tmp_path_factory.mktemp("gguf") / "good.gguf", model, type="Q8_0")


def opened(path):
    pretrained = open_pretrained(path)
    pretrained.weights(pretrained.skeleton())
    return pretrained.tokenizer()


def rewritten(source, path, changes):
    """A copy with other values. A tensor is a type and its bytes, and None removes."""
    header, writer = read_header(source), gguf.GGUFWriter(path, "llama")
    tensors = {name: (info.type, info.read().numpy()) for name, info in header.tensors.items()}
    writer.kv_data[0].clear()
    for key, value in (header.metadata | tensors | changes).items():
        if isinstance(value, tuple):
            writer.add_tensor(key, value[1], raw_dtype=value[0])
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def zeros(type, *shape):
    kind = gguf.GGMLQuantizationType[type]
    return kind, np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8)


def test_the_header_is_what_the_gguf_package_reads(good):
    header, reader = read_header(good), gguf.GGUFReader(good)
    fields = {key: f.contents() for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata == fields
    for tensor in reader.tensors:
        assert header.tensors[tensor.name].read().numpy().tobytes() == tensor.data.tobytes()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "rwkv7"}, "architecture 'rwkv7'"),
        ({"general.architecture": None}, "architecture None"),
        ({"general.type": "adapter"}, "of type 'adapter'"),
        ({QUERY: zeros("IQ4_XS", 128, 256)}, "as IQ4_XS"),
        ({QUERY: zeros("Q5_1", 128, 256)}, "as Q5_1"),
        ({QUERY: zeros("Q8_0", 96, 256)}, r"shape \[96, 256\], but its metadata asks"),
        ({QUERY: None}, "lacks 'model.layers.0.self_attn.q_proj.weight'"),
        ({"blk.0.attn_q_norm.weight": zeros("F32", 32)}, "attn_q_norm.*no place"),
        ({"rope_freqs.weight": zeros("F32", 16)}, "not above 0"),
        ({"llama.attention.clamp_kqv": 8.0}, "clamp_kqv to 8.0"),
        ({"llama.attention.causal": False}, "causal to False"),
        ({"llama.attention.value_length": 16}, "value_length to 16"),
        ({"llama.rope.dimension_count": 16}, "dimension_count to 16"),
        ({"llama.rope.scaling.type": "other"}, "scaling.type to 'other'"),
        ({"llama.attention.layer_norm_rms_epsilon": None}, "lacks llama.attention.layer_norm"),
        ({"llama.block_count": 10**9}, "above the limit of 512 layers"),
        ({"llama.block_count": 2}, "lacks 'model.layers.1"),
        ({"llama.attention.head_count": [4, 4]}, "invalid"),
        ({"llama.attention.head_count": 0}, "invalid"),
        ({"tokenizer.ggml.eos_token_id": 999}, "eos_token_id is 999"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "pre-tokenizer 'unheard-of'"),
        ({"split.count": 2}, "one of 2 parts"),
    ],
)
def test_refuses_by_name(good, tmp_path, changes, cause):
    with pytest.raises(ModelError, match=cause):
        opened(rewritten(good, tmp_path / "bad.gguf", changes))


def test_an_older_transformers_is_told_what_it_needs(good, tmp_path, monkeypatch):
    model = tiny_gguf_model("llama", num_hidden_layers=1)
    monkeypatch.setattr(requirement.transformers, "__version__", "5.17.0")
    for use in (
        lambda: opened(good),
        lambda: write_model(tmp_path / "new.gguf", model, tiny_tokenizer()),
    ):
        with pytest.raises(ModelError, match=r"needs transformers 5\.27"):
            use()


def test_a_file_is_known_by_its_content(good, tmp_path):
    (blob := tmp_path / "sha256-0123").write_bytes(good.read_bytes())
    assert len(opened(blob)) == len(opened(good))
    (tmp_path / "page.gguf").write_text("<html>")
    for name, cause in [
        ("page.gguf", "no GGUF file"),
        ("no.gguf", "not exist"),
        ("", r"page\.gguf"),
    ]:
        with pytest.raises(ModelError, match=cause):
            opened(tmp_path / name)


def test_a_cut_file_is_refused(good, tmp_path):
    data, start = good.read_bytes(), min(info.start for info in read_header(good).tensors.values())
    for size in [*range(4, 40), *random.Random(0).sample(range(40, start), 40), len(data) - 1]:
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(ModelError, match="truncated or corrupt"):
            open_pretrained(path)


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_damage_to_the_header_raises_only_our_error(good, tmp_path, count):
    data, chance = good.read_bytes(), random.Random(count)
    keys = [key.encode() for key in (*read_header(good).metadata, *read_header(good).tensors)]
    for number in range(count):
        key = chance.choice([b"GGUF", *keys])
        at = data.index(key) + len(key) + chance.choice([-9, -1, 0, 4, 4, 4, 8, 12, 20, 24])
        noise = chance.choice(
            [chance.randbytes(1), bytes(4), b"\xff" * 4, struct.pack("<Q", 2**40)]
        )
        path = tmp_path / f"{number}.gguf"
        path.write_bytes(data[: max(at, 0)] + noise + data[max(at, 0) + len(noise) :])
        with contextlib.suppress(ModelError):
            assert len(opened(path)) > 256
        path.unlink()
