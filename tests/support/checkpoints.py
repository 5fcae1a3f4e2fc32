"""A tiny tokenizer, a tiny checkpoint folder and data files, all made without a network."""

import json

import tokenizers
import transformers
from tokenizers import decoders, pre_tokenizers, processors

from tests.support.models import tiny_model

BOS, END, TURN = "<s>", "<|end|>", "<|turn|>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|turn|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SUMS = [
    {"question": f"What is {a} + {b}?" + " Be brief." * (a % 2), "answer": f"It is {a + b}."}
    for a in range(5)
    for b in (3, 8)
]
_CORPUS = ["user assistant system", "What is it? It is Paris. Be brief.", "Hello there Hello"]


def tiny_tokenizer(chat_template=CHAT_TEMPLATE, adds_bos=False, **special_tokens):
    """Byte-level BPE in which a space joins the next word, and the end token also pads."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=[TURN, BOS, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(
            single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=chat_template,
        **{"bos_token": BOS, "eos_token": END, "pad_token": END, **special_tokens},
    )


def save_checkpoint(folder, family="llama", tokenizer=None, **overrides):
    """Write a tiny random model and its tokenizer to `folder`, and return `folder`."""
    tokenizer = tokenizer or tiny_tokenizer()
    tiny_model(family, **{"vocab_size": len(tokenizer), **overrides}).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_rows(path, rows=SUMS):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
