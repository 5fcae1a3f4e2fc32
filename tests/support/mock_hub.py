"""The real hub client on a mock transport: no request leaves the process."""

import contextlib

import huggingface_hub
from huggingface_hub.utils import _http

# Version 1 of the client uses httpx, and version 2 its successor.
httpx = getattr(_http, "httpx2", None) or _http.httpx


@contextlib.contextmanager
def serving(answer, folder, monkeypatch):
    """`answer` gets every request. `folder` is the current one, and has the cache."""
    monkeypatch.chdir(folder)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(folder / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(answer)))
    yield
    huggingface_hub.set_client_factory(_http.default_client_factory)
