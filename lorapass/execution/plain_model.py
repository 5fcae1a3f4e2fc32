"""A model as it is without lorapass: the check that it is so, and weightless copies of it."""

import torch
from torch import nn

from lorapass.bind.bind import PLACEHOLDER, owner_of
from lorapass.bind.bitsandbytes import is_linear_4bit, make_plain
from lorapass.bind.weight_property import unbind_weights
from lorapass.capture.labels import Labelling, find_labelling
from lorapass.capture.transformers_calls import drop_hub_kernels
from lorapass.capture.weightless import weightless_copy
from lorapass.errors import ModelError
from lorapass.execution.compiled_model import CompiledModel, compiled_of, is_transformed
from lorapass.runtime.core.tensor_type import FLOAT_DTYPES
from lorapass.utils.text import first_line


def check_model(model: nn.Module) -> None:
    """Refuse what already has adapters or quantized weights."""
    if isinstance(model, torch.export.ExportedProgram):
        raise ModelError("an ExportedProgram of torch.export is no module: pass its .module()")
    if not isinstance(model, nn.Module):
        raise ModelError(f"expected an nn.Module, not a {type(model).__name__}")
    for name, module in model.named_modules():
        where = name or "the model"
        library = type(module).__module__.partition(".")[0]
        if is_transformed(module):
            raise ModelError(f"{where} is already transformed")
        if library == "peft":
            raise ModelError(
                f"{where} is a PEFT module: pass the plain model, or keep PEFT and use "
                'torch.compile(model, backend="lorapass")'
            )
        method = getattr(module, "is_quantized", False) and vars(module).get("quantization_method")
        method = getattr(method, "value", method)
        if method and method != "bitsandbytes" and _holds_codes(module):
            raise ModelError(
                f"transformers has loaded {where} in {method}, with layers of its own. Pass the "
                "checkpoint's name or its GGUF file to lorapass.load, which keeps it packed"
            )
        if library == "bitsandbytes" and not is_linear_4bit(module):
            raise ModelError(f"{where} is a bitsandbytes module other than Linear4bit")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise ModelError(f"{name} is not initialised yet: call the model once first")


def _holds_codes(model: nn.Module) -> bool:
    """transformers also calls a model quantized whose weights it has decoded."""
    tensors = (*model.parameters(), *model.buffers())
    plain = (*FLOAT_DTYPES, torch.bool)
    has_codes = any(each.ndim > 1 and each.dtype not in plain for each in tensors)
    classes = (type(module).__module__ for module in model.modules())
    return has_codes or any(name.startswith("transformers.integrations") for name in classes)


def analysis_copy(model: nn.Module) -> nn.Module:
    try:
        weightless = weightless_copy(model)
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the model cannot be copied for analysis: {first_line(error)}") from error
    make_plain(weightless)
    drop_hub_kernels(weightless)
    return weightless


def labelling_of(compiled: CompiledModel) -> Labelling | None:
    """How the model's loss reads its labels. If its plan did not ask, dry runs tell now."""
    if compiled.labelling is None:
        compiled.labelling = find_labelling(plain_copy(compiled.model), compiled.decisions.example)
    return compiled.labelling


def plain_copy(model: nn.Module) -> nn.Module:
    """A weightless copy of a transformed model, as it was before."""
    weightless, parameters = analysis_copy(model), compiled_of(model).decisions.parameters
    compiled_of(weightless).uninstall()
    unbind_weights(weightless)
    weightless._parameters.pop(PLACEHOLDER, None)
    stubs: dict[str, nn.Parameter] = {}
    for path, (shared_as, shape, dtype) in parameters.items():
        stub = nn.Parameter(torch.zeros((), dtype=dtype).expand(shape), requires_grad=False)
        module, attribute = owner_of(weightless, path)
        # Set anew, in the model's own order.
        module._parameters.pop(attribute, None)
        module._parameters[attribute] = stubs.setdefault(shared_as, stub)
    return weightless
