"""Passes that put the runtime's ops in the place of torch's."""
