"""Imported first by a process that others are forked from. No thread may exist at a fork."""

import os

import torch

torch.set_num_threads(1)
# The first backward pass starts a thread for each device. In a build for CUDA, it would count one
# after any trace, even without a GPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
torch.zeros((), requires_grad=True).backward()
