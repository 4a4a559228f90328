import itertools
import random
import re
import runpy
import shutil
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import snell
from snell.explain.page.layering import TRACK, lay_out

MARKUP = "<img src=x onerror=alert(1)>\"'</script>&amp;"
MODEL = f"""\
import numpy as np, snell
def build():
    graph = snell.Graph()
    x = graph.input({MARKUP!r}, (graph.dim({MARKUP + "n"!r}, max=99), 64))
    for n in range(3):
        up = (x @ graph.weight(f"<u>{{n}}", np.ones((64, 256), np.float32))).relu()  # {MARKUP}
        x = x + up @ graph.weight(f"down{{n}}", np.ones((256, 64), np.float32))
    graph.output("y", x.softmax(-1))
    return graph
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    (path := tmp_path_factory.mktemp("user") / "a&b's.py").write_text(MODEL)
    build = runpy.run_path(path)["build"]
    return replace(snell.compile({MARKUP: build(), "other": build()}).explain(), title=MARKUP)


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_every_kernel_graph_and_buffer(report):
    page = Parsed(report.html())
    classes = Counter(attributes.get("class") for _, attributes in page.elements)
    regions = sum(len(phase.regions) for phase in report.phases)
    assert classes["kernel"] == len(report.kernels)
    assert classes["diagram before"] == classes["diagram after"] == regions
    assert all(x.source in page.text and x.loops in page.text for x in report.kernels)
    buffers = sum(len(phase.arena.buffers) for phase in report.phases)
    assert page.text.count(", in waves ") == buffers > 0
    assert "No search has timed these kernels" in page.text


def test_users_names_stay_text_and_the_page_asks_for_nothing(report):
    page = Parsed(html := report.html())
    tags = Counter(tag for tag, _ in page.elements)
    assert (tags["script"], tags["img"], tags["u"]) == (1, 0, 0)
    assert f"# {MARKUP}" in page.text and "a&b's.py:6" in page.text
    assert not [x for _, x in page.elements if "src" in x or x.get("href", "data:,") != "data:,"]
    assert not re.search(r"https?:|@import|url\(", html)


@pytest.mark.parametrize("seed", range(20))
def test_edges_run_rightwards_and_nothing_overlaps(seed):
    rng = random.Random(seed)
    inputs = [rng.sample(range(n), min(n, rng.randrange(4))) for n in range(rng.randrange(60))]
    layering = lay_out(inputs)
    assert len(layering.edges) == sum(map(len, inputs))
    for a, b, points in layering.edges:
        assert (points[0], points[-1]) == (layering.vertices[a], layering.vertices[b])
        assert all(q[0] == p[0] + 1 for p, q in itertools.pairwise(points))
    tracks = {point for *_, points in layering.edges for point in points[1:-1]}
    room = [(x, 1) for x in layering.vertices] + [(x, TRACK) for x in tracks]
    for (p, tall), (q, other) in itertools.combinations(room, 2):
        assert p[0] != q[0] or abs(p[1] - q[1]) > (tall + other) / 2 - 1e-6


@pytest.mark.slow
def test_the_page_works_in_chromium(report, tmp_path):
    from playwright.sync_api import expect, sync_playwright

    report.write_html(path := tmp_path / "page.html")
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs Chromium"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, problems, requests = browser.new_page(color_scheme="light"), [], []
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda x: problems.append(x))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        expect(page.locator("h1")).to_have_text(MARKUP)

        page.get_by_role("tab", name="other").click()
        expect(page.locator("#phase-1")).to_be_hidden()
        phase = page.locator("#phase-2")
        row, bar = (phase.locator(f"{x}[data-kernel=K1]") for x in (".kernel", ".shares span"))
        expect(row.locator(".loops")).to_be_hidden()
        bar.hover()
        expect(phase.locator(".roofline circle.lit")).to_have_count(1)
        bar.click()
        expect(row.locator(".loops")).to_be_visible()
        row.locator(".source summary").click()
        expect(row.locator(".source pre")).to_contain_text("EXPORT int run")

        background = "getComputedStyle(document.body).backgroundColor"
        light = page.evaluate(background)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(background) != light
        page.click("#theme")
        assert page.evaluate(background) == light

        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 400
        assert (problems, requests) == ([], [path.as_uri()])
