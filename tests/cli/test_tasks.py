import json

import numpy as np
import pytest
from support import task_models
from support.commands import refusal, run
from support.task_models import LONG, TEXTS, encoded, noise

import snell.tasks

REFERENCE = "--device", "reference"
pytestmark = pytest.mark.filterwarnings("ignore::snell.tasks.TruncationWarning")


@pytest.fixture
def loaded(tmp_path_factory):
    """A model's folder, and the model, which its own tests hold to transformers."""

    def load(write):
        folder = task_models.shared(write, tmp_path_factory)
        return folder, snell.tasks.load(folder, device="reference")

    return load


def test_embed_takes_arguments_or_lines(loaded):
    (folder, model), texts = loaded(task_models.encoder), [*TEXTS, LONG]
    done = run("embed", folder, *texts, "--json", *REFERENCE)
    np.testing.assert_array_equal(json.loads(done.stdout)["embeddings"], model.embed(texts))
    assert done.stderr.startswith("snell: text 7 has more tokens than the 48")
    lines = "".join(f"{x}\r\n" for x in [*texts, " ", ""]).encode("utf-8-sig")
    rows = run("embed", folder, *REFERENCE, given=lines).stdout.splitlines()
    np.testing.assert_array_equal(np.loadtxt(rows, np.float32), model.embed(texts))


def test_rerank_prints_scores_in_order_or_texts_by_rank(loaded):
    folder, model = loaded(task_models.classifier)
    words, scores = ("rerank", folder, "--query", "Who?", *TEXTS), model.score("Who?", TEXTS)
    assert json.loads(run(*words, "--json", *REFERENCE).stdout) == {"scores": scores.tolist()}
    ranked = [x[10:] for x in run(*words, *REFERENCE).stdout.splitlines()]
    assert ranked == [TEXTS[n] for n in np.argsort(-scores)]


def test_transcribe_takes_a_file_or_a_pipe(loaded, tmp_path):
    (folder, model), data = loaded(task_models.whisper), encoded(noise(3), "flac", "flac")
    (path := tmp_path / "a.flac").write_bytes(data)
    expected = model.transcribe(data)
    found = json.loads(run("transcribe", folder, path, "--json", *REFERENCE).stdout)
    assert (found["text"], found["duration"]) == (expected.text, 3)
    assert [x["end"] for x in found["segments"]] == [x.end for x in expected.segments]
    piped = run("transcribe", folder, "-", "--format", "srt", *REFERENCE, given=data)
    assert piped.stdout == expected.srt()


def test_a_missing_extra_is_named_with_its_command(cache, tmp_path, tmp_path_factory):
    folder = task_models.shared(task_models.encoder, tmp_path_factory)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    message = refusal("embed", folder, "a", PYTHONPATH=task_models.path_with(tmp_path))
    assert 'pip install ".[transformers]"' in message
