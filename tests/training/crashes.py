"""Every state in which a kill could leave a folder."""

import contextlib
import os
import shutil

import pytest


@contextlib.contextmanager
def crash_states(folder, scratch):
    """Gives a list that gains a copy of `folder` before each step that changes its files."""
    copies = []

    def copying_first(operation):
        def run(*arguments, **options):
            copies.append(shutil.copytree(folder, scratch / str(len(copies))))
            return operation(*arguments, **options)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        yield copies
