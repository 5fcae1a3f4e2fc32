"""Adapters in PEFT's format: their keys, their files, saving and loading."""
