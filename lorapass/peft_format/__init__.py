"""PEFT's adapter folder as files, with no model at hand."""
