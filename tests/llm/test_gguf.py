import hashlib
import http.server
import json
import shutil
import struct
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import gguf_files, tiny_llama
from support.commands import refusal, run
from support.tiny_llama import AWKWARD, TOKENS, logits_in_steps

import snell.llm
from snell.llm.loading import find

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16}


def reference(model, **options):
    return snell.llm.load(model, device="reference", context=64, **options)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tiny_llama.write(tmp_path_factory.mktemp("gguf"))
    return gguf_files.write(folder, folder / "tiny-Q8_0.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("llama", "Q4_1", {"rope_parameters": LLAMA3}),
        ("mistral", "F16", {}),
        ("qwen2", "BF16", {}),
        ("qwen3", "Q5_0", {}),
        ("qwen3_moe", "MXFP4", {}),
        ("gemma2", "F32", {}),
        ("gemma3_text", "Q8_0", {}),
    ],
)
def test_each_family_gives_the_logits_of_its_rounded_checkpoint(family, kind, changes, tmp_path):
    folder = tiny_llama.write(tmp_path, family=family, **AWKWARD[family] | changes)
    path = gguf_files.write(folder, tmp_path / "model.gguf", kind, per_shard=11)
    expected = tiny_llama.logits(folder, TOKENS[:31])[-2:]
    got = logits_in_steps(reference(path, quant="none"), [30, 31])
    np.testing.assert_allclose(got, expected, atol=2e-4)


@pytest.mark.parametrize("quant", ["auto", "q8_0", "f32", "q4_0"])
def test_a_file_runs_in_its_own_format_or_in_another_as_its_checkpoint_does(file, quant):
    folder = reference(file.parent, quant=quant.replace("auto", "q8_0"))
    got, expected = (logits_in_steps(x, [30]) for x in (reference(file, quant=quant), folder))
    np.testing.assert_array_equal(got, expected)


def test_a_file_brings_its_own_tokenizer_template_and_defaults(tmp_path):
    def edit(writer):
        writer.add_sampling_temp(0.5)
        writer.add_sampling_top_k(7)
        writer.add_expert_shared_feed_forward_length(0)  # real files have such idle keys

    folder = tiny_llama.write(tmp_path)
    path = gguf_files.write(folder, tmp_path / "a [b].bin", edit=edit)
    for raw in (False, True):
        ours = reference(path).generate("naïve 東京</s>", raw=raw, max_tokens=8, seed=1)
        theirs = reference(folder).generate(
            "naïve 東京</s>", raw=raw, max_tokens=8, seed=1, temperature=0.5, top_k=7
        )
        assert (list(ours), ours.prompt_token_ids) == (list(theirs), theirs.prompt_token_ids)
    assert find(str(path)).defaults.stop_tokens == {257}


def test_an_export_cannot_replace_its_own_model(file):
    with pytest.raises(snell.ArgumentError, match="export to a"):
        reference(file).export(file)
    assert file.read_bytes().startswith(b"GGUF")


def test_a_missing_shard_is_named_whichever_shard_is_given(scratch_model):
    first = gguf_files.write(scratch_model, scratch_model / "m.gguf", per_shard=8)
    _, second, third = sorted(scratch_model.glob("*.gguf"))
    assert len(find(str(third)).header.tensors) == 21
    second.unlink()
    with pytest.raises(snell.ModelError, match=r"shard m-00002-of-00003\.gguf .* is missing"):
        find(str(first))
    with pytest.raises(snell.ModelError, match="is one of 3 shards"):
        find(str(first.rename(scratch_model / "m.gguf")))


def after(data, key, skip, value):
    """With the bytes replaced that come `skip` after a name."""
    at = data.index(key.encode()) + len(key) + skip
    return data[:at] + value + data[at + len(value) :]


HUGE = struct.pack("<Q", 1 << 60)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda x: b"", "is truncated"),
        (lambda x: x[:900], "is truncated, within its header"),
        (lambda x: x[:-100], "truncated or damaged: 'output.weight' would end at byte"),
        (lambda x: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda x: b"<html>" + x, "isn't a GGUF file"),
        (lambda x: after(x, "GGUF", 0, b"\x09"), "version 9"),
        (lambda x: after(x, "GGUF", 4, HUGE), "claims 1,152,921,504,606,846,976 tensors"),
        (lambda x: after(x, "GGUF", 12, HUGE), "claims .* keys"),
        (lambda x: after(x, "GGUF", 20, HUGE), "claims .* bytes in a string"),
        (lambda x: after(x, "ggml.tokens", 8, HUGE), "claims .* items in a list"),
        (lambda x: after(x, "token_embd.weight", 0, b"\xff" * 4), "claims .* dims"),
        (lambda x: after(x, "token_embd.weight", 4, HUGE), "would end at byte"),
        (lambda x: after(x, "token_embd.weight", 20, b"\x10"), "has type IQ2_XXS"),
        (lambda x: after(x, "token_embd.weight", 20, b"\xf0"), "has type number 240"),
        (lambda x: after(x, "feed_forward_length", 4, b"\0\0\0\x7f"), "header describes"),
        (lambda x: after(x, "block_count", 4, b"\xff" * 4), "block_count"),
        (lambda x: after(x, "value_length", 4, b"\x08"), "sets attention.value_length to 8"),
        (lambda x: x.replace(b"llama", b"mamba"), "architecture 'mamba'"),
        (lambda x: x.replace(b"value_length", b"clamp_kqv___"), "sets attention.clamp_kqv"),
        (lambda x: x.replace(b"gpt-2", b"novel"), "sets tokenizer.ggml.pre to 'novel'"),
        (lambda x: x.replace(b"1.ffn_up", b"1.ffn_xx"), "lacks the tensor blk.1.ffn_up.weight"),
    ],
)
def test_a_damaged_file_is_named_with_no_large_allocation(file, damage, words, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(damage(file.read_bytes()))
    tracemalloc.start()
    with pytest.raises(snell.ModelError, match=words):
        reference(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


@settings(max_examples=150)
@given(st.data())
def test_no_damage_to_a_header_gives_a_traceback(file, tmp_path_factory, data):
    content = bytearray(file.read_bytes())
    ends = st.integers(0, 700) | st.integers(content.index(b"bos_token"), content.index(b"blk.1."))
    content[data.draw(ends)] ^= data.draw(st.sampled_from([1, 2, 8, 0x80, 0xFF]))
    (path := tmp_path_factory.getbasetemp() / "flipped.gguf").write_bytes(content)
    try:
        source = find(str(path), context=1, device="reference")
        assert source.tokenizer.encode("hi", raw=False)
        assert source.defaults and source.program(["main"], 0, 1)
    except snell.SnellError as error:
        assert str(error)


@pytest.fixture
def hub(file, scratch_model, tmp_path):
    """A repository with a single file, a split one in a folder, and no config.json."""
    (root := tmp_path / "repository" / "BF16").mkdir(parents=True)
    gguf_files.write(scratch_model, root / "tiny-BF16.gguf", "BF16", per_shard=12)
    for name in (file.name, "mmproj-Q8_0.gguf"):
        shutil.copy(file, root.parent / name)
    files = {
        x.relative_to(root.parent).as_posix(): x.read_bytes() for x in root.parent.rglob("*.gguf")
    }
    commit, asked = "1" * 40, []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = self.path.partition("?")[0]
            listing = [
                {"type": "file", "path": x, "size": len(y), "oid": commit} for x, y in files.items()
            ]
            about = listing if "/tree/" in path else {"id": "owner/tiny", "sha": commit}
            asked.append(name := path.partition(f"/resolve/{commit}/")[2])
            body = files[name] if name else json.dumps(about).encode()
            self.send_response(200)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        yield {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "*"}, asked
        server.shutdown()


def test_a_tag_picks_one_file_of_a_hub_repository(hub, file):
    environment, asked = hub
    words = "--prompt", "hi", "--max-tokens", 4, "--device", "reference", "--context", 32, "--json"
    expected = reference(file).generate("hi", max_tokens=4)
    answer = run("generate", "owner/tiny:q8_0", *words, **environment)
    assert json.loads(answer.stdout)["text"] == "".join(expected)
    assert set(asked) == {"", "tiny-Q8_0.gguf"}
    assert json.loads(run("generate", "owner/tiny:BF16", *words, **environment).stdout)["token_ids"]
    asked.clear()
    assert run("generate", "owner/tiny:Q8_0", *words, **environment).stdout == answer.stdout
    listed = "BF16/tiny-BF16-00001-of-00002.gguf, tiny-Q8_0.gguf"
    assert f"no Q4_K_M: it has {listed}" in refusal(
        "generate", "owner/tiny:Q4_K_M", *words, **environment
    )
    assert f"{listed}: pick one" in refusal("generate", "owner/tiny", *words, **environment)
    assert not asked
