"""Checks that stop a hopeless run before its first step."""
