"""Write a stream of tensors as a safetensors checkpoint, one shard at a time."""

import json
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from lorapass.pretrained.tensors.safetensors_files import INDEX_FILE, SINGLE_FILE

# One shard is all that is held in memory.
SHARD_BYTES = 2**29


def write_shards(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the tensors as one file, or as numbered shards with their index."""
    shard: dict[str, Tensor] = {}
    keys: list[list[str]] = []
    total = 0

    def flush() -> None:
        path = folder / str(len(keys))
        path.touch()
        usual_mode = path.stat().st_mode  # safetensors makes its files private.
        safetensors.torch.save_file(shard, path, {"format": "pt"})
        path.chmod(usual_mode)
        keys.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and tensor.nbytes + sum(each.nbytes for each in shard.values()) > SHARD_BYTES:
            flush()
        shard[key] = tensor.contiguous()
        total += tensor.nbytes
    flush()
    names = [f"model-{n:05}-of-{len(keys):05}.safetensors" for n in range(1, len(keys) + 1)]
    for number, name in enumerate(names if len(names) > 1 else [SINGLE_FILE]):
        (folder / str(number)).rename(folder / name)
    if len(names) > 1:
        weight_map = {key: name for name, own in zip(names, keys, strict=True) for key in own}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
