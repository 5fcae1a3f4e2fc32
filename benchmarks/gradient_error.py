"""How far adapter gradients are from plain fp32 autograd on the same NF4 weights."""

import dataclasses
import tempfile
from pathlib import Path

import bitsandbytes.functional as bnb
import click
import safetensors.torch
import torch
import transformers
from torch import Tensor, nn

from benchmarks.harness import ours, peer, report
from benchmarks.harness.learner import Batch, Learner
from benchmarks.harness.texts import real_text
from lorapass import Plan
from lorapass.pretrained import open_pretrained


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M", help="Its linears are nn.Linear.")
@click.option("--length", type=click.IntRange(8), default=256, help="Tokens in the longest row.")
@click.option("--b-std", type=click.FloatRange(0, min_open=True), default=0.01, help="Size of B.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Seeds the adapter.")
def main(model: str, length: int, b_std: float, seed: int) -> None:
    corpus, plan = real_text(), Plan(seed=seed)
    without_int8 = dataclasses.replace(plan, int8_backward="off")
    lengths = [length, length // 2 + 1, length * 3 // 4 - 1]
    batch = corpus.ragged_batch(open_pretrained(model).tokenizer(), lengths)
    report.print_machine()
    print(f"{model}, rows of {lengths} tokens of {corpus.name}, B ~ N(0, {b_std}^2)")
    with tempfile.TemporaryDirectory() as folder:
        adapter = Path(folder, "adapter")
        ours.save_initial_adapter(model, adapter, plan)
        randomize_b(adapter, b_std, seed)
        exact_loss, exact = loss_and_gradients(
            peer.adapted(decoded_base(model, plan), adapter), batch
        )
        learners = {
            'lorapass, precision="auto"': ours.learner(model, adapter, plan),
            'lorapass, int8_backward="off"': ours.learner(model, adapter, without_int8),
            "PEFT in bf16": peer.stock(model, adapter, plan, torch.bfloat16),
        }
    rows = [["fp32 autograd", f"{exact_loss:.5f}", "", ""]]
    for name, learner in learners.items():
        print(f"{name}: {learner.description}")
        loss, gradients = loss_and_gradients(learner, batch)
        whole, worst = relative_errors(gradients, exact)
        rows.append([name, f"{loss:.5f}", f"{whole:.2%}", f"{worst:.2%}"])
    report.print_table(["", "loss", "error of the whole gradient", "of the worst tensor"], rows)


def randomize_b(adapter: Path, std: float, seed: int) -> None:
    """With B = 0, A has no gradient. Values fit bf16, so that all hold the very same adapter."""
    path = adapter / "adapter_model.safetensors"
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for key, tensor in sorted(safetensors.torch.load(path.read_bytes()).items()):
        if ".lora_B." in key:
            tensor = std * torch.randn(tensor.shape, generator=generator)
        tensors[key] = tensor.bfloat16().float()
    safetensors.torch.save_file(tensors, path)


def decoded_base(name: str, plan: Plan) -> nn.Module:
    """A plain fp32 model whose linears hold what bitsandbytes decodes, with none of our code."""
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in model.base_model.modules():
        if isinstance(module, nn.Linear):
            codes, state = bnb.quantize_4bit(
                module.weight.data,
                blocksize=plan.block_size,
                compress_statistics=plan.double_quant,
                quant_type=plan.quant,
            )
            module.weight.data = bnb.dequantize_4bit(codes, state)
    return model


def loss_and_gradients(learner: Learner, batch: Batch) -> tuple[float, dict[str, Tensor]]:
    return learner.backward(batch).item(), learner.gradients()


def relative_errors(found: dict[str, Tensor], exact: dict[str, Tensor]) -> tuple[float, float]:
    """In the Euclidean norm: over all tensors together, and for the worst one."""
    errors = torch.stack([(found[key].double() - exact[key]).norm() for key in exact])
    sizes = torch.stack([each.double().norm() for each in exact.values()])
    return float(errors.norm() / sizes.norm()), float((errors / sizes).max())


if __name__ == "__main__":
    main()
