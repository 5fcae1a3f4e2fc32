"""Generation with an adapter beside unadapted transformers, and against the memory's speed.

Times are those of whole `generate` calls, prompt included, apart from the share of the bandwidth.
"""

import copy
import time
from collections.abc import Iterator
from typing import Any

import click
import torch
import transformers

import lorapass
from benchmarks.harness import report
from benchmarks.harness.texts import real_text
from benchmarks.harness.workloads import SMALL

# SmolLM2-1.7B.
LARGE = {
    "vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32,
    "num_key_value_heads": 32, "tie_word_embeddings": True, "max_position_embeddings": 8192,
}  # fmt: skip
_PROMPT_LENGTHS = (40, 24, 56, 33, 47, 28, 52, 38)


def prompts(rows: int) -> dict[str, torch.Tensor]:
    """Left-padded rows of real text, of unequal length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    batch = real_text().ragged_batch(tokenizer, _PROMPT_LENGTHS[:rows])
    return {
        name: torch.stack(
            [row.roll(-n) for row, n in zip(batch[name], _PROMPT_LENGTHS, strict=False)]
        )
        for name in ("input_ids", "attention_mask")
    }


def with_trained_adapter(model: Any) -> Any:
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.01)
    return model


def seconds(model: Any, batch: dict[str, torch.Tensor], tokens: int, repeats: int = 1) -> float:
    """The best time for exactly so many new tokens in each row."""
    model.generation_config.eos_token_id = None
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        output = model.generate(**batch, max_new_tokens=tokens, do_sample=False, pad_token_id=0)
        times.append(time.perf_counter() - began)
        assert output.shape[1] == batch["input_ids"].shape[1] + tokens
    return min(times)


def small_rows(tokens: int, repeats: int) -> Iterator[list[str]]:
    ours = with_trained_adapter(lorapass.load(SMALL))
    peers = {
        name: transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=dtype)
        for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
    }
    for rows in (1, 8):
        batch = prompts(rows)
        first = seconds(ours, batch, tokens)
        ours_s = {"": seconds(ours, batch, tokens, repeats)}
        if rows == 1:
            ours_s[", first call"] = first
        name, theirs = _faster_peer(peers, batch, tokens, repeats)
        for kind, own in ours_s.items():
            rates = (f"{rows * tokens / each:.0f}" for each in (own, theirs))
            work = f"135M, {rows} x {tokens} tokens{kind}"
            yield [
                work,
                "tokens/s",
                *rates,
                f"transformers in {name}",
                f"{theirs / own:.2f}x",
            ]


def _faster_peer(
    peers: dict[str, Any], batch: dict[str, torch.Tensor], tokens: int, repeats: int
) -> tuple[str, float]:
    """Its name and time. After one whole answer of each, it gets as many tries as we do."""
    times = {}
    for name, peer in peers.items():
        seconds(peer, {key: each[:, -2:] for key, each in batch.items()}, 2)
        times[name] = seconds(peer, batch, tokens)
    name = min(times, key=times.__getitem__)
    return name, seconds(peers[name], batch, tokens, repeats)


def read_bandwidth() -> float:
    """Bytes per second that all threads read from memory, by the better of two loops."""
    matrix, vector, best = torch.ones(2**15, 2**12), torch.ones(2**12), float("inf")
    for read in [matrix.sum, lambda: matrix @ vector] * 8:
        began = time.perf_counter()
        read()
        best = min(best, time.perf_counter() - began)
    return matrix.nbytes / best


def large_model(layers: int) -> Any:
    """Random weights. The layers are copies of one, which is quick to make."""
    config = transformers.LlamaConfig(**LARGE, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for index in range(1, layers):
        layer = copy.deepcopy(model.model.layers[0], {id(model.config): model.config})
        layer.self_attn.layer_idx = index
        model.model.layers.append(layer)
    model.config.num_hidden_layers = layers
    return with_trained_adapter(lorapass.transform(model))


def large_row(layers: int, tokens: int, repeats: int) -> list[str]:
    bandwidth, model, batch = read_bandwidth(), large_model(layers), prompts(1)
    # The frozen weights alone count, and not the adapter or the cache.
    frozen = [each for each in (*model.parameters(), *model.buffers()) if not each.requires_grad]
    seconds(model, batch, 8)
    per_token = (
        seconds(model, batch, 8 + tokens, repeats) - seconds(model, batch, 8, repeats)
    ) / tokens
    rate = sum(each.nbytes for each in frozen) / per_token
    work = f"1.7B's shape, {layers} layers, {1 / per_token:.1f} tokens/s"
    return [
        work,
        "GB/s",
        f"{rate / 1e9:.1f}",
        f"{bandwidth / 1e9:.1f}",
        "memory",
        f"{rate / bandwidth:.2f}x",
    ]


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["small", "large"]))
@click.option("--tokens", default=128, show_default=True, help="New tokens in each answer.")
@click.option("--layers", default=24, show_default=True, help="Of the large model.")
@click.option("--repeats", default=3, show_default=True)
def main(only: str | None, tokens: int, layers: int, repeats: int) -> None:
    report.print_machine()
    transformers.logging.disable_progress_bar()
    rows = [] if only == "large" else list(small_rows(tokens, repeats))
    if only != "small":
        rows.append(large_row(layers, tokens // 4, repeats))
    report.print_table(["work", "unit", "lorapass", "beside", "which is", "ratio"], rows)


if __name__ == "__main__":
    main()
