"""Each example runs as a user would run it, on the real model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "quickstart",
        "grpo",
        "training_loop",
        "own_objective",
        "peft_compile",
        "trainer",
        "sft_trainer",
        "classifier",
        "fx_graph",
    ],
)
def test_it_leaves_an_adapter(name, tmp_path):
    # Beside other workers, more threads than this one has would wait for each other.
    variables = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = sys.executable, EXAMPLES / f"{name}.py"
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    assert list(tmp_path.glob("run-*/adapter_model.safetensors"))
