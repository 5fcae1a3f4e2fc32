"""Conversations as a model's text, through its chat template. Training and generation share it."""
