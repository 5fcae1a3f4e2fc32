"""Find the transformers models within any module, without importing transformers."""

from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    return any(
        (cls.__module__, cls.__name__) == ("transformers.modeling_utils", "PreTrainedModel")
        for cls in type(module).__mro__
    )


def pretrained_parts(model: nn.Module) -> list[str]:
    """The paths of the outermost transformers models: `[""]` if the model is one itself."""
    parts: list[str] = []
    for path, module in model.named_modules():
        if is_pretrained(module) and not any(is_within(path, part) for part in parts):
            parts.append(path)
    return parts


def is_within(path: str, module: str) -> bool:
    return not module or path == module or path.startswith(f"{module}.")


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))
