"""Passes that give each computation one spelling."""
