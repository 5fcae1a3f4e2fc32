"""llama.cpp makes the tokenizer's own ids of any text."""

import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import Regex, models, normalizers, pre_tokenizers

from lorapass.errors import ModelError
from tests.support.checkpoints import BOS, CHAT_TEMPLATE, END, TURN, tiny_tokenizer
from tests.support.llama_cpp import (
    llama_cpp_ids,
    needs_gguf_tables,
    needs_llama_cpp,
    tiny_gguf_model,
    write_gguf,
)

pytestmark = [needs_llama_cpp, needs_gguf_tables]
PIECES = [*"abeHT019.,(/ \n", "  ", "\n\n", "'s", "'RE", "caf\u00e9", "\u4e2d", "\U0001f600", "123"]


def random_text(seed, more=()):
    return "a" + "".join(random.Random(seed).choices([*PIECES, *more], k=1500))


def trained(pre_tokenizer, **settings):
    """A vocabulary with merges across all words, so that any other way of splitting shows."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False, **settings)
    backend.train_from_iterator([random_text(seed) for seed in range(4)], trainer)
    return backend


def byte_level(pre_tokenizer, ignore_merges=False):
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend = trained(whole, initial_alphabet=whole.alphabet(), special_tokens=[TURN, BOS, END])
    backend.pre_tokenizer, backend.model.ignore_merges = pre_tokenizer, ignore_merges
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token=BOS, eos_token=END
    )
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def sentencepiece(kind, **settings):
    """As transformers builds it from a SentencePiece model, whose merges follow from its scores."""
    learnt = json.loads(trained(pre_tokenizers.Metaspace(split=False)).to_str())["model"]["vocab"]
    pieces = [each for each in learnt if "\u4e2d" not in each]  # That one falls back on bytes.
    tokens = ["<unk>", BOS, "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {token: row for row, token in enumerate(tokens)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in vocabulary and piece[cut:] in vocabulary
    ]
    tokenizer = kind(vocab=vocabulary, merges=merges, bos_token=BOS, eos_token="</s>", **settings)
    tokenizer.add_special_tokens({"extra_special_tokens": [TURN, END]})
    return tokenizer


def assert_same_ids(tokenizer, text, folder):
    model = tiny_gguf_model("llama", tokenizer, num_hidden_layers=1, vocab_size=len(tokenizer) + 5)
    file = write_gguf(folder / "model.gguf", model, tokenizer)
    assert llama_cpp_ids(file, text) == tokenizer(text).input_ids


@pytest.mark.parametrize(
    "name", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o"]
)
def test_each_way_of_splitting_words(name, tmp_path):
    from lorapass.pretrained.gguf.pre_tokenizers import splitter  # It imports the tables.

    tokenizer = byte_level(splitter(name), ignore_merges=name in ("llama-bpe", "tekken"))
    assert_same_ids(tokenizer, random_text(9, [TURN, END, "<think>"]), tmp_path)


def test_sentencepiece_with_a_space_before_the_text(tmp_path):
    tokenizer = sentencepiece(transformers.LlamaTokenizer, add_bos_token=True)
    assert_same_ids(tokenizer, random_text(9), tmp_path)


@pytest.mark.parametrize("kind", [transformers.LlamaTokenizer, transformers.GemmaTokenizer])
def test_sentencepiece_between_special_tokens(kind, tmp_path):
    tokenizer = sentencepiece(kind, chat_template=CHAT_TEMPLATE)
    assert_same_ids(tokenizer, TURN + random_text(9, [TURN, END]), tmp_path)


def test_special_tokens_that_swallow_spaces(tmp_path):
    tokenizer = sentencepiece(transformers.LlamaTokenizer, chat_template=CHAT_TEMPLATE)
    stripping = [tokenizers.AddedToken(each, rstrip=True, special=True) for each in (TURN, END)]
    tokenizer.add_tokens([*stripping, "<|endoftext|>"], special_tokens=True)
    assert_same_ids(tokenizer, TURN + random_text(9, [TURN, END]), tmp_path)


def test_other_swallowing_is_refused_only_where_a_chat_has_such_spaces(tmp_path):
    tokenizer = tiny_tokenizer(CHAT_TEMPLATE.replace("<|end|>\n", END))
    tokenizer.add_tokens([tokenizers.AddedToken(END, rstrip=True, special=True)])
    assert_same_ids(tokenizer, f"{TURN}Hello{END}there", tmp_path)
    tokenizer.chat_template = CHAT_TEMPLATE
    with pytest.raises(ModelError, match="swallows"):
        assert_same_ids(tokenizer, "Hello", tmp_path)


@pytest.mark.parametrize(
    ("part", "value"),
    [
        ("normalizer", normalizers.Lowercase()),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True)),
        ("pre_tokenizer", pre_tokenizers.Split(Regex(r"\d\d"), "isolated")),
        ("model", models.WordLevel({"a": 0}, unk_token="a")),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(part, value, tmp_path):
    tokenizer, model = tiny_tokenizer(), tiny_gguf_model("llama")
    setattr(tokenizer.backend_tokenizer, part, value)
    with pytest.raises(ModelError, match=r"would not read text .* without --merged"):
        write_gguf(tmp_path / "model.gguf", model, tokenizer)
