import dataclasses
import shutil

import pytest
from torch import nn

import lorapass
from tests.analysis.views.hostile import HOSTILE, Block, Tower
from tests.support.models import tiny_model


@pytest.fixture(scope="session")
def report():
    plan = lorapass.Plan(tp=2, sp=True, pp=2, microbatches=2, recompute="full")
    model = tiny_model("llama", num_hidden_layers=8)
    return lorapass.inspect(model, plan, batch_shape=(4, 32), memory="1MiB")


@pytest.fixture(scope="session")
def hostile_report():
    kind = type(HOSTILE[0], (Block,), {})
    model = Tower({name: kind() for name in HOSTILE})
    model.register_parameter(HOSTILE[1], nn.Parameter(model.first.weight.new_ones(2, 3, 4, 5)))
    return dataclasses.replace(lorapass.inspect(model), model=" ".join(HOSTILE))


# Playwright keeps an event loop running, which other tests must not meet.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, tmp_path):
    """The page must ask for nothing but itself, and raise no error, warning or dialog."""
    path, complaints, requests = tmp_path / "page.html", [], []
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: complaints.append(str(what)))
    page.on("request", lambda request: requests.append(request.url))

    def open_(report):
        path.write_text(report.to_html(), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_
    page.close()
    assert complaints == []
    assert set(requests) == {path.as_uri()}
