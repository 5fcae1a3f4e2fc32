"""Passes that join several ops into one."""
