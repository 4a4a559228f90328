import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from support import gguf_files, tiny_llama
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


def fuse(writer):
    """As the converter's --fuse-qkv does."""
    (tensors,) = writer.tensors
    for name in [x for x in tensors if ".attn_q." in x]:
        parts = [tensors.pop(name.replace("_q.", f"_{x}.")) for x in "qkv"]
        rows = np.concatenate([x.tensor for x in parts])
        writer.add_tensor(name.replace("_q.", "_qkv."), rows, raw_dtype=parts[0].dtype)


def drop_output_biases(writer):
    for layer in range(2):
        del writer.tensors[0][f"blk.{layer}.attn_output.bias"]


def add_keys(keys):
    def edit(writer):
        for key, value in keys.items():
            kind = gguf.GGUFValueType.get_type(value)
            writer.kv_data[0][f"{writer.arch}.{key}"] = gguf.GGUFValue(value, kind)

    return edit


def drop_window(writer):
    for key in [x for x in writer.kv_data[0] if "sliding_window" in x]:
        del writer.kv_data[0][key]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
IGNORED = {"rope.scaling.yarn_attn_factor": 0.5, "rope.scaling.yarn_ext_factor": 2.0}
IGNORED |= {"attention.layer_norm_epsilon": 0.1, "attention.head_count": [4, 4]}
SHARPER = YARN | {"attention_factor": 1.5 * (1 + 0.1 * np.log(4).item())}


@pytest.mark.parametrize(
    ("family", "changes", "edit"),
    [
        ("llama", {"attention_bias": True}, fuse),
        ("qwen3", {"rope_parameters": YARN}, add_keys(IGNORED)),
        ("qwen3", {"rope_parameters": SHARPER}, add_keys({"rope.scaling.attn_factor": 1.5})),
        (
            "qwen2",
            {"rope_parameters": YARN | {"truncate": False}},
            add_keys({"rope.scaling.yarn_truncate": False}),
        ),
        ("gemma3_text", AWKWARD["gemma3_text"] | {"sliding_window_pattern": 1}, drop_window),
    ],
    ids=["fused", "ignored keys", "attn_factor", "truncate", "no window"],
)
def test_what_llama_cpps_converter_may_write_is_taken(family, changes, edit, tmp_path):
    folder = tiny_llama.write(tmp_path, family=family, **changes)
    path = gguf_files.write(folder, tmp_path / "model.gguf", "Q8_0", edit=edit)
    (got,) = logits_in_steps(reference(path, quant="none"), [30])
    np.testing.assert_allclose(got, tiny_llama.logits(folder, TOKENS[:30])[-1], atol=2e-4)


def test_a_llama_file_may_have_only_the_biases_of_qwen2(tmp_path):
    folder = tiny_llama.write(tmp_path, attention_bias=True)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors |= {name: x * 0 for name, x in tensors.items() if name.endswith("o_proj.bias")}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    path = gguf_files.write(folder, tmp_path / "model.gguf", edit=drop_output_biases)
    (got,) = logits_in_steps(reference(path), [30])
    np.testing.assert_allclose(got, tiny_llama.logits(folder, TOKENS[:30])[-1], atol=2e-4)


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
        (lambda x: after(x, "token_embd.weight", 20, b"\x0f"), "has type Q8_K"),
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
