"""The examples that run with no Python, built and run as a user does."""

import functools
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from matplotlib import cbook
from support.commands import EXAMPLES

pytestmark = pytest.mark.slow


def test_a_c_program_names_a_photo(tmp_path):
    make = "make", "-C", EXAMPLES / "classify_in_c", f"OUT={tmp_path}", f"PYTHON={sys.executable}"
    subprocess.run(make, check=True)
    photo = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    command = tmp_path / "classify", tmp_path, tmp_path / "labels.txt", photo
    done = subprocess.run(command, capture_output=True, text=True)
    assert "military uniform" in done.stdout.splitlines()[1]
    assert (done.returncode, "Can't read" in done.stderr) == (1, True)


def test_a_page_ranks_sentences_in_chromium(tmp_path):
    from playwright.sync_api import expect, sync_playwright
    from sentence_transformers import SentenceTransformer

    subprocess.run(
        [sys.executable, EXAMPLES / "embed_in_a_page" / "prepare.py", tmp_path], check=True
    )
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    assert chromium, "this test needs Chromium"
    query, lines = (
        "Wo ist mein Hund? 🐕",
        ["<b>Our dog</b> ran off.", "Bake it.", "and so on " * 200],
    )
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda x: problems.append(x))
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        expect(page.locator("li").first).to_contain_text("Knead the dough", timeout=120_000)
        page.get_by_label("A question").fill(query)
        page.get_by_label("Sentences").fill("\n".join(lines))
        shown = page.locator("li").evaluate_all(
            "x => x.map(y => [y.lastChild.data, +y.firstChild.value])"
        )
        server.shutdown()
    oracle = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    wanted, *vectors = oracle.encode([query, *lines])
    expected = {line: vector @ wanted for line, vector in zip(lines, vectors, strict=True)}
    assert dict(shown) == pytest.approx(expected, abs=1e-3)
    assert not problems
