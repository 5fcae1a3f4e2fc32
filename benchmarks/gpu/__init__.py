"""The GPU tests, and QLoRA on a random Llama beside a baseline: `python -m benchmarks.gpu`."""
