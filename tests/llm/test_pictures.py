import json
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import commands, tiny_vision
from support.engines import drafting_from, grow
from support.tiny_vision import KINDS, noise, saved, turn

import snell.llm
from snell.llm import asking, graphs, loading
from snell.llm.pictures import images

WIDE, TALL = noise(70, 45), noise(20, 33, seed=1)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: tiny_vision.write(tmp_path_factory.mktemp(kind), kind) for kind in KINDS}


@pytest.mark.parametrize("device", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_about_two_images_is_that_of_transformers(folders, kind, device):
    model = snell.llm.load(folders[kind], device=device, context=256, draft="none")
    said = [turn("user", WIDE, TALL, "Which?")]
    prompt, tokens, logits = tiny_vision.answer(folders[kind], kind, said, 4)
    list(answer := model.generate("Which?", images=[WIDE, saved(TALL)], max_tokens=4))
    assert (answer.prompt_token_ids, answer.token_ids) == (prompt, tokens)
    np.testing.assert_allclose(graphs.last_logits(model._engine.program), logits[-1], atol=3e-4)


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_prompts_with_images_are_cut_batched_and_drafted_like_any_other(folders, kind, monkeypatch):
    monkeypatch.setattr("snell.llm.engine.CHUNK", 21)
    monkeypatch.setattr("snell.llm.engine.BUSY_CHUNK", 18)
    source = loading.find(str(folders[kind]), context=128, device="reference").shared(512, 4)
    engine, shown = loading.compiled(source, 0, 1, "auto")._engine, [[WIDE, TALL], [TALL], []]
    wanted = [tiny_vision.answer(folders[kind], kind, [turn("user", *x, "So?")], 6) for x in shown]
    engine.drafting = drafting_from(wanted[0][0] + wanted[0][1])
    replies = (asking.reply_to_prompt(source, "So?", False, None, {}, x) for x in shown)
    texts = [x.answer.source for x in replies]
    assert sum(x.accepted for x in grow(engine, texts, 6))
    assert [x.tokens for x in texts] == [prompt + tokens for prompt, tokens, _ in wanted]


def test_a_chat_reuses_what_it_read_of_an_image_and_never_for_another(folders):
    model = snell.llm.load(folders["idefics3"], device="reference", context=512)
    for image in (WIDE, ImageOps.invert(WIDE)):
        chat = model.chat()
        first = "".join(chat.send("What is it?", images=[image], max_tokens=0))
        list(answer := chat.send("And?", max_tokens=3))
        said = [turn("user", image, "What is it?"), turn("assistant", first), turn("user", "And?")]
        assert answer.token_ids == tiny_vision.answer(folders["idefics3"], "idefics3", said, 3)[1]
        list(again := chat.regenerate(max_tokens=3))
        assert again.token_ids == answer.token_ids
        assert (answer._answer.source.reused, again._answer.source.reused > 60) == (0, True)


def test_a_user_who_writes_a_placeholder_writes_only_text(folders):
    source = loading.find(str(folders["qwen3_vl"]), context=256)
    reply = asking.reply_to_prompt(source, "<image>\ufffc", False, None, {}, [TALL])
    tokens = reply.answer.prompt_token_ids
    assert "<image>\ufffc" in source.tokenizer.native.decode(tokens, skip_special_tokens=True)
    assert tokens.count(tiny_vision.START) == 1


def test_an_image_is_seen_as_a_viewer_shows_it():
    exif = Image.Exif()
    exif[0x0112] = 6  # a phone that was held upright
    grey, half = TALL.convert("L"), TALL.copy()
    half.paste("white", (0, 0, 10, 33))
    hidden = TALL.convert("RGBA")
    hidden.paste((0, 0, 0, 0), (0, 0, 10, 33))
    for file, wanted in (
        (saved(TALL.rotate(90, expand=True), exif=exif), TALL),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (saved(hidden), half),
        (saved(TALL.convert("CMYK"), "TIFF"), TALL),
        (saved(TALL, "WEBP", lossless=True), TALL),
    ):
        np.testing.assert_array_equal(images.decoded(file), wanted.convert("RGB"))


def claiming(side):
    """A small PNG file whose header gives another size."""
    data = saved(TALL)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ([saved(WIDE)[:300]], "image 1 is refused: it is damaged"),
        ([WIDE, b"%!PS-Adobe-3.0 EPSF-3.0"], "image 2 is refused: it is damaged, or none of PNG"),
        ([claiming(9000)], "9,000 by 9,000 pixels"),
        ([claiming(60_000)], "over 67,108,864 pixels"),
        (["no such.png"], "image no such.png is refused: it can't be read: No such file"),
        ([noise(900, 2)], "aspect ratio"),
        ([TALL] * 33, "at most 32 images"),
        ([WIDE] * 9, "and the context holds 128"),
        ("one.png", "must be a list"),
    ],
)
def test_a_bad_image_is_refused_before_any_weight_is_read(folders, given, words):
    source = loading.find(str(folders["qwen3_vl"]), context=128)
    with pytest.raises(snell.ArgumentError, match=words):
        asking.reply_to_prompt(source, "What?", False, None, {}, given)


def test_the_command_takes_images_and_says_if_a_model_cannot(folders, tiny, tmp_path):
    TALL.save(path := tmp_path / "a photo.png")
    words = "What?", "--image", path, "-n", 3, "--device", "reference"
    done = commands.run("generate", folders["smolvlm"], *words, "--json")
    wanted = tiny_vision.answer(folders["smolvlm"], "smolvlm", [turn("user", TALL, "What?")], 3)
    assert json.loads(done.stdout)["token_ids"] == wanted[1]
    assert "takes no images" in commands.refusal("generate", tiny, *words)
