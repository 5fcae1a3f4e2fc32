"""The page, in Chromium."""

import itertools

import pytest
from torch import nn

import lorapass
from tests.analysis.views.hostile import HOSTILE
from tests.end_to_end.awkward.networks import build
from tests.support.models import tiny_model

BOXES = "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"


def choose_pass(page, name):
    page.locator("#passes button", has_text=name).click()


def titles(page, selector):
    return page.locator(f"{selector} > text:first-of-type").all_text_contents()


def fill_of(locator):
    return locator.first.evaluate("element => getComputedStyle(element).fill")


def test_one_layer_before_and_after_a_pass(open_page, report):
    page = open_page(report)
    assert page.locator("#scope option").first.text_content() == "model.layers.1, one of 8"
    assert page.locator("#passes span").all_text_contents()[1:] == list(report.pass_names)
    choose_pass(page, "fuse-siblings")
    assert titles(page, "#before .removed") == ["sharded_linears"] * 5
    assert titles(page, "#after .added") == ["sharded_linears"] * 2
    choose_pass(page, "shard-regions")
    assert titles(page, "#before .node").count("gather_features") == 5
    assert "gather_features" not in titles(page, "#after .node")
    page.select_option("#scope", label="whole model, layers folded")
    choose_pass(page, "fuse-loss")
    assert "head_loss" in titles(page, "#after .added")
    assert page.locator("#after .layers").count() == 2


@pytest.mark.slow
def test_no_boxes_overlap_in_any_graph(open_page, report):
    page = open_page(report)
    page.check("#minor")
    for scope, name in itertools.product((0, 1), ("simplify", "lower-linears", "cut-stages")):
        page.select_option("#scope", index=scope)
        choose_pass(page, name)
        boxes = page.locator("#after .node .body:last-of-type, #after .node.op .body")
        frame = page.locator("#after svg").evaluate_all(BOXES)[0]
        drawn = boxes.evaluate_all(BOXES)
        assert len(drawn) > 10
        for a, b in itertools.permutations(drawn, 2):
            assert frame["left"] <= a["left"] < a["right"] <= frame["right"]
            assert not (a["left"] <= b["left"] < a["right"] and a["top"] <= b["top"] < a["bottom"])


def test_colours_tell_shards_and_stages(open_page, report):
    page = open_page(report)
    keys = page.locator("#graph > .legend li").all_text_contents()
    assert {"column-parallel", "row-parallel", "features split", "tokens split"} <= set(keys)
    nodes = [page.locator("#after .node", has_text=t) for t in ("up_proj", "down_proj", "rms_norm")]
    assert len({fill_of(node.locator(".body")) for node in nodes}) == 3
    page.select_option("#scope", index=1)
    page.select_option("#colouring", "stage")
    first, second = (each.locator(".body") for each in page.locator("#after .layers").all())
    assert fill_of(first) != fill_of(second)


def test_search_and_details(open_page, report):
    page = open_page(report)
    page.keyboard.press("/")
    page.keyboard.type("DOWN_proj")
    assert titles(page, "#after .hit") == ["sharded_linears"]
    assert page.locator("#sites tbody td:first-child").all_text_contents() == [
        "model.layers.*.mlp.down_proj\u00d78"
    ]
    page.click("#after .hit")
    details = page.inner_text("#details")
    assert "model.layers.1.mlp.down_proj: 48 \u00d7 88, nf4, rank 16" in details
    assert "forward reduce-scatter" in details
    page.keyboard.press("Escape")
    assert page.is_hidden("#details")
    page.fill("#search", "layers.2 k_proj")
    assert page.inner_text("#sites tbody code") == "model.layers.2.self_attn.k_proj"
    page.fill("#search", "no such thing")
    assert page.inner_text("#found") == "no match"


def test_memory_and_timeline_are_drawn_to_scale(open_page, report):
    page, data = open_page(report), report.to_dict()
    most = max(rank["peak_bytes"] for rank in data["ranks"])
    bars = page.locator("#memory .track")
    assert "does not fit in 1 MiB" in page.inner_text("#figures")
    for bar, stage in ((bars.first, 0), (bars.last, 1)):
        peak = max(rank["peak_bytes"] for rank in data["ranks"] if rank["pp"] == stage)
        (frame,), parts = (bar.locator(s).evaluate_all(BOXES) for s in ("div", "i:not(.limit)"))
        assert sum(p["width"] for p in parts) == pytest.approx(frame["width"] * peak / most, abs=1)
    bars.first.click()
    assert "activations: " in page.inner_text("#details")

    slots = sorted(data["timeline"], key=lambda slot: slot["pp_rank"])
    frame = page.locator("#timeline .track > div").evaluate_all(BOXES)[0]
    scale = frame["width"] / max(slot["end"] for slot in slots)
    assert len(slots) == 8
    for slot, block in zip(slots, page.locator(".work").evaluate_all(BOXES), strict=True):
        edges = [frame["left"] + scale * slot[edge] for edge in ("start", "end")]
        assert [block["left"], block["right"]] == pytest.approx(edges, abs=1)
    page.locator(".work").last.click()
    assert "backward of micro-batch 1" in page.inner_text("#details")


@pytest.mark.slow
def test_light_and_dark(open_page, report):
    page = open_page(report)

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    light = background()
    page.emulate_media(color_scheme="dark")
    assert background() != light
    page.click("#theme")
    assert background() == light


def test_names_stay_text(open_page, hostile_report):
    page = open_page(hostile_report)
    assert HOSTILE[1] in page.title()
    assert page.locator("#scope option").first.text_content() == f"blocks.{HOSTILE[1]}, one of 4"
    assert f"blocks.{HOSTILE[0]}.{HOSTILE[2]}" in page.locator("#sites code").all_text_contents()
    assert HOSTILE[1] in page.locator("#skipped code").all_text_contents()
    page.locator("#after .node", has_text=HOSTILE[0]).click()
    assert f"{HOSTILE[0]} > Linear" in page.inner_text("#details")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert not {"\x1b", "\u202e"} & set(page.inner_text("body"))


def test_the_policy_stops_a_script_that_got_in(browser, report):
    page = browser.new_page()
    page.set_content(report.to_html().replace("<main>", "<main><script>window.ran = 1</script>"))
    assert page.locator(".node").count() > 0
    assert page.evaluate("window.ran") is None


class Unrunnable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x):
        raise ValueError("never")


@pytest.mark.parametrize(
    ("model", "shown"), [(Unrunnable(), "No graph was traced"), (nn.Linear(4, 3), "lora_linears")]
)
def test_models_without_layers(open_page, model, shown):
    page = open_page(lorapass.inspect(model))
    assert shown in page.locator("#graph").text_content()
    assert page.locator(".omission").count() == isinstance(model, Unrunnable)
    assert page.locator("#sites tbody tr").count() == 1


def checkpointed():
    model = tiny_model("gpt2", num_hidden_layers=8)
    model.gradient_checkpointing_enable()
    return model


ODD_MODELS = {
    "checkpointed": (checkpointed, "transformer.h.1, one of 8"),
    "graph break": (lambda: build("breaks_inside_a_region"), "whole model"),
    "loop": (lambda: build("loops_over_depth"), "first, one of 4"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ODD_MODELS)
def test_every_pass_of_odd_models_is_drawn(open_page, kind):
    make, scope = ODD_MODELS[kind]
    page = open_page(lorapass.inspect(make()))
    assert page.locator("#scope option").first.text_content() == scope
    for index in range(page.locator("#scope option").count()):
        page.select_option("#scope", index=index)
        for button in page.locator("#passes button").all():
            button.dispatch_event("click")
            assert page.locator("#after .node.op").count() > 3
