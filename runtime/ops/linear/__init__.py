"""Linears and experts with their adapters."""
