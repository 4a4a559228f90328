import json
import shutil
from pathlib import Path

import pytest
from support import gguf_files, saved, tiny_llama
from support.commands import run

import snell.llm
from snell.llm.loading import find

FORMAT_1 = Path(__file__).parent / "data" / "format-1.snell"
ABOUT, TOKENIZER = "extras/language model", "extras/tokenizer.json"
TEXT = "The same text, before and after."


def answers(model):
    conversation = model.chat("Be brief.")
    pieces = [
        *model.generate("naïve", max_tokens=6, seed=1),
        *conversation.send("Hi", max_tokens=3, seed=2),
    ]
    return pieces, model.perplexity(TEXT)


@pytest.mark.slow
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


def without_newer_keys(path):
    """As an export was before it recorded BOS, with no ends and a gap among its ids."""
    parts = saved.entries(path)
    about, native = (json.loads(parts[x][2]) for x in (ABOUT, TOKENIZER))
    del about["chat_bos"], about["tool_use_template"]
    about["generation_config"]["eos_token_id"] = []
    native["model"]["vocab"].pop("!")
    for name, value in {ABOUT: about, TOKENIZER: native}.items():
        parts[name] = saved.of_bytes(json.dumps(value).encode())
    return saved.write(path, parts)


def test_an_export_keeps_its_templates_bos_and_ends(scratch_model, tmp_path):
    (scratch_model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    file = gguf_files.write(
        scratch_model,
        tmp_path / "m.gguf",
        edit=lambda writer: writer.add_string("tokenizer.chat_template.tool_use", "</s>"),
    )
    snell.llm.load(file, device="reference", context=32).export(path := tmp_path / "m.snell")
    said = [{"role": "user", "content": "</s>"}]
    expected = find(str(file)).tokenizer.encode_chat(said)
    assert expected[0] == 256 and len(expected) == 5
    source = find(str(path))
    assert source.tokenizer.encode_chat(said, tools=[{}]) == [256, 257]
    assert (source.tokenizer.encode_chat(said), source.defaults.stop_tokens) == (expected, {257})
    older = find(str(without_newer_keys(shutil.copy(path, tmp_path / "older.snell"))))
    assert (older.tokenizer.encode_chat(said), older.defaults.stop_tokens) == (expected, {257})
    assert older.tokenizer.native.get_vocab_size() == 264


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
    newer = json.dumps(json.loads(parts[key][2]) | {"format": 5}).encode()
    with pytest.raises(snell.ModelError, match="newer format 5"):
        snell.llm.load(saved.write(tmp_path / "a.snell", parts | {key: saved.of_bytes(newer)}))
    del parts[key]
    with pytest.raises(snell.ModelError, match="holds a program, not a language model"):
        snell.llm.load(saved.write(tmp_path / "b.snell", parts))
