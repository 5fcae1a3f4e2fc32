"""The chat templates that TRL ships, each with a byte tokenizer that knows its markers."""

import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers
from tokenizers import AddedToken, decoders, pre_tokenizers

_TRL = importlib.util.find_spec("trl")  # Importing it would take seconds.
TEMPLATES = {
    path.stem: path
    for path in sorted(Path(_TRL.origin).parent.glob("chat_templates/*.jinja") if _TRL else ())
}
EOS = "</s>"
_SPECIAL = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
)
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response|assistant)>")
# GLM's answers have no end token. Its config stops generation at the next turn's marker.
_STOPS = ("<|user|>", "<|observation|>")


def model_of(name):
    """The tokenizer, and a config."""
    source = TEMPLATES[name].read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({character: i for i, character in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    roles = ["<|user|>", "<|assistant|>", "<|system|>"] * name.startswith("phi")
    backend.add_special_tokens(sorted({"<s>", EOS, *roles, *_SPECIAL.findall(source)}))
    backend.add_tokens([AddedToken(tag) for tag in sorted(set(_TAGS.findall(source)))])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, bos_token="<s>", eos_token=EOS
    )
    stops = [EOS, *_STOPS * name.startswith("glm"), *["<|im_end|>"] * name.startswith("olmo")]
    return tokenizer, transformers.GenerationConfig(
        eos_token_id=tokenizer.convert_tokens_to_ids(stops)
    )
