"""The examples that run real models, run as a user runs them."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from matplotlib import cbook
from PIL import ExifTags, Image
from scipy import signal
from support.commands import EXAMPLES
from support.commands import example as run

pytestmark = pytest.mark.slow

SPEECH = Path(__file__).parent / "data" / "speech.wav"
WORDS = "he was not an ill disposed young man"
LINES = [
    "The train to Leeds leaves at nine.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Our puppy chewed the sofa again.",
    "Hi",
]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def test_lines_are_ranked_by_meaning_and_a_second_run_needs_no_pytorch():
    Path("notes.txt").write_text("\n\n".join([*LINES, "and so on " * 100]), encoding="utf-8")
    query = "How do I bake bread?"
    first = run("embed_sentences", "notes.txt", query)
    score, line = first.stdout.splitlines()[0].split(maxsplit=1)
    assert line == LINES[1]
    assert "Only the first 256 tokens count" in first.stderr

    name = "sentence-transformers/all-MiniLM-L6-v2"
    features = transformers.pipeline("feature-extraction", name)
    pair = (torch.tensor(features(text))[0].mean(0) for text in (line, query))
    assert float(score) == pytest.approx(torch.cosine_similarity(*pair, dim=0).item(), abs=1e-3)

    second = run("embed_sentences", "notes.txt", query, flags=("-X", "importtime"))
    imported = set(re.findall(r"\| +(\w+)$", second.stderr, re.M))
    assert imported & {"snell", "torch", "transformers"} == {"snell"}
    assert second.stdout == first.stdout


def test_a_photo_gets_its_label_however_it_is_stored():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        photo = Image.open(file).copy()
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    photo.save("upright.png")
    photo.rotate(90, expand=True).save("sideways.png", exif=turned)
    photo.convert("RGBA").save("alpha.png")
    photo.convert("L").save("grey.png")
    Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257).save("deep.png")
    photo.convert("P").save("palette.gif")
    Path("text.png").write_text("not a picture", encoding="utf-8")

    files = "upright.png", "sideways.png", "alpha.png", "grey.png", "deep.png", "palette.gif"
    done = run("classify_image", "missing.png", "text.png", *files, status=1)
    upright, sideways, alpha, grey, deep, palette = re.findall(r"\n((?: .*\n)+)", done.stdout)
    assert "military uniform" in upright.splitlines()[0]
    assert upright == sideways == alpha
    assert grey == deep
    assert "military uniform" in grey
    assert "military uniform" in palette
    assert re.findall(r"Can't read (\S+):", done.stderr) == ["missing.png", "text.png"]


def test_a_long_stereo_recording_loses_no_word():
    """The eighth sentence straddles the thirtieth second."""
    speech, rate = soundfile.read(SPEECH)
    sentence = np.pad(signal.resample_poly(speech, 44_100, rate), (0, 48_000))
    sound = np.tile(sentence, 9)
    soundfile.write("long.wav", np.stack([np.zeros_like(sound), sound], 1), 44_100, "PCM_24")
    lines = run("transcribe", "long.wav").stdout.splitlines()
    assert len(lines) == 2
    assert words(" ".join(lines)) == " ".join([WORDS] * 9)


def test_whisper_gives_the_tokens_that_transformers_generates():
    example = runpy.run_path(str(EXAMPLES / "transcribe.py"))  # torch trips on a Path in `__file__`
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(example["MODEL"])
    listen = transformers.WhisperFeatureExtractor.from_pretrained(example["MODEL"])
    program, speech = example["build"](whisper), example["read"](SPEECH)
    # The second is shorter, so it would show anything that the first left in the state.
    for sound in (speech, speech[: len(speech) // 2]):
        heard = listen(sound, sampling_rate=16_000, return_tensors="pt").input_features
        tokens = example["decode"](program, heard.numpy(), whisper.generation_config)
        assert tokens == whisper.generate(heard, task="transcribe")[0].tolist()


@pytest.mark.parametrize(
    ("name", "rest", "content", "reason"),
    [
        ("embed_sentences", ["query"], None, "No such file"),
        ("embed_sentences", ["query"], b"\xff\xfe", "isn't UTF-8"),
        ("embed_sentences", ["query"], b" \n", "no text"),
        ("transcribe", [], None, "No such file"),
        ("transcribe", [], b"RIFF, and then nonsense", "as sound"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(name, rest, content, reason):
    if content is not None:
        Path("input.bin").write_bytes(content)
    (message,) = run(name, "input.bin", *rest, status=1).stderr.splitlines()
    assert "input.bin" in message
    assert reason in message
