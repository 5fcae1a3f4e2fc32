import bitsandbytes.functional as bnb
import torch

from lorapass.passes.canonicalize.lift_bitsandbytes import LiftBitsandbytes
from lorapass.passes.lower.lower_linears import LowerLinears
from tests.passes.programs import frozen, rewrite, tensor

CODES, STATE = bnb.quantize_4bit(frozen(8, 64).data, blocksize=64, quant_type="nf4")
INPUTS = [tensor(3, 64), CODES]


def product(x, codes):
    if isinstance(x, torch.Tensor):
        return x @ bnb.dequantize_4bit(codes, STATE).T
    return torch.ops.bitsandbytes.gemm_4bit.default(x, codes, (8, 64), STATE.absmax, 64, "nf4")


def test_its_matmul_becomes_ours_on_the_same_bytes():
    change = rewrite(product, INPUTS, LiftBitsandbytes(), LowerLinears())
    assert change.after == ["join_packed", "lora_linears", "getitem"]


def test_codes_that_the_graph_computes_are_left_and_reported():
    change = rewrite(lambda x, codes: product(x, codes + 0), INPUTS, LiftBitsandbytes(), runs=False)
    assert change.is_nothing and "not recognised" in change.reasons
