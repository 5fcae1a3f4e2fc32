"""Write, edit and compare tiny checkpoints."""

import json

import safetensors.torch
import torch

from lorapass.pretrained import open_pretrained


def save(model, folder, sharded=False):
    model.save_pretrained(folder, max_shard_size="20KB" if sharded else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == sharded
    return folder


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    edited = edit(safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file(edited, path, metadata={"format": "pt"})


def opened(name_or_folder):
    pretrained = open_pretrained(name_or_folder)
    skeleton = pretrained.skeleton()
    return skeleton, pretrained.weights(skeleton)


def ties(model):
    names = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return list(names.values())


def assert_loads_as_transformers_does(folder, model_class):
    expected = model_class.from_pretrained(folder)
    skeleton, weights = opened(folder)
    assert type(skeleton) is type(expected)
    assert ties(skeleton) == ties(expected)
    for name, parameter in expected.named_parameters():
        placeholder, read = skeleton.get_parameter(name), weights.read(name)
        assert placeholder.is_meta
        assert placeholder.dtype == parameter.dtype, name
        assert read.dtype == weights.dtype(name)
        assert read.is_contiguous()
        assert read.untyped_storage().nbytes() == read.nbytes
        assert torch.equal(read.to(parameter.dtype), parameter), name
    for name, buffer in expected.named_buffers():
        own = skeleton.get_buffer(name)
        assert not own.is_meta
        assert own.dtype == buffer.dtype, name
        assert torch.equal(weights.read(name).to(own) if name in weights.names else own, buffer)
    assert set(weights.names) <= dict(expected.named_parameters()).keys() | {
        name for name, _ in expected.named_buffers()
    }
    return skeleton, weights
