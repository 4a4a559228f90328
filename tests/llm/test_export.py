import json
import shutil
from pathlib import Path

import pytest
from support import saved, tiny_llama
from support.commands import run

import snell.llm

FORMAT_1 = Path(__file__).parent / "data" / "format-1.snell"
TEXT = "The same text, before and after."


def answers(model):
    conversation = model.chat("Be brief.")
    pieces = [
        *model.generate("naïve", max_tokens=6, seed=1),
        *conversation.send("Hi", max_tokens=3, seed=2),
    ]
    return pieces, model.perplexity(TEXT)


def test_an_export_does_all_that_its_model_did(scratch_model, tmp_path):
    tiny_llama.edit(scratch_model / "generation_config.json", do_sample=True, top_k=5)
    words = "--quant", "q8_0", "--context", 64, "--device", "reference"
    path = tmp_path / "m.snell"
    assert run("export", scratch_model, "-o", path, *words).returncode == 0
    expected = answers(snell.llm.load(scratch_model, quant="q8_0", context=64, device="reference"))
    shutil.rmtree(scratch_model)
    model = snell.llm.load(path, device="reference")
    assert answers(model) == expected
    model.export(path)
    assert answers(snell.llm.load(path, device="reference")) == expected
    done = run("perplexity", path, "--file", "-", "--json", *words, given=TEXT.encode())
    assert json.loads(done.stdout) == {"perplexity": expected[1], "scored_tokens": 32, "windows": 1}


@pytest.mark.slow
def test_an_export_stays_quantised_and_every_command_takes_it(tiny, tmp_path):
    model = snell.llm.load(tiny, quant="nvfp4")
    model.export(path := tmp_path / "m.snell")
    arrays = (x[2] for name, x in saved.entries(path).items() if name.startswith("arrays/"))
    assert sum(map(len, arrays)) < (tiny / "model.safetensors").stat().st_size / 6
    assert answers(snell.llm.load(path)) == answers(model)
    for command in (["bench"], ["explain"], ["tune", "--budget", 1], ["chat", "--max-tokens", 2]):
        assert json.loads(run(*command, path, "--json", given=b"hi").stdout)


def test_a_file_of_format_1_still_answers():
    model = snell.llm.load(FORMAT_1, device="reference")
    list(answer := model.generate("Hi", max_tokens=6))
    assert answer.token_ids == [80, 42, 95, 102, 123, 102]  # as transformers has them
    assert model.perplexity(TEXT) == pytest.approx(315.451, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"quant": "bf16"}, "exported with --quant auto"), ({"context": 65}, "from 1 to 64")],
)
def test_what_an_export_has_settled_cannot_be_changed(options, words):
    with pytest.raises(snell.ArgumentError, match=words):
        snell.llm.load(FORMAT_1, **options)


def test_a_newer_model_or_a_bare_program_is_named(tmp_path):
    parts, key = saved.entries(FORMAT_1), "extras/language model"
    newer = json.dumps(json.loads(parts[key][2]) | {"format": 3}).encode()
    with pytest.raises(snell.ModelError, match="newer format 3"):
        snell.llm.load(saved.write(tmp_path / "a.snell", parts | {key: saved.of_bytes(newer)}))
    del parts[key]
    with pytest.raises(snell.ModelError, match="holds a program, not a language model"):
        snell.llm.load(saved.write(tmp_path / "b.snell", parts))
