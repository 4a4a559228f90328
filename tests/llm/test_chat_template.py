"""A chat has the tokens that transformers gives it, but only its template makes control tokens."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import tiny_llama
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers

import snell
from snell.llm import tokenizer
from snell.llm.loading import find
from snell.llm.tokenizer import Tokenizer
from snell.models.files import Files

CONTROLS = "<|user|>", "<|assistant|>", "<|end|>", "<s>", "<turn>"
# Each writes the same control tokens, whatever the text.
TEMPLATES = {
    "adjacent fields": (
        "{% for m in messages %}<turn>{{ m.name }}{{ m.content }}<|end|>\n{% endfor %}"
    ),
    "a token from a role": (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<|' + m.role + '|>' + m.content | trim + '<|end|>' }}{% endfor %}"
    ),
    "text between brackets": "{% for m in messages %}{{ '<' ~ m.name ~ '>' }}<|end|>{% endfor %}",
    "a look inside": (
        "{% for m in messages %}{{ m.content.replace('</think>', '') }}"
        "{{ m.content.split('</think>') | join }}{{ 'T' if '<|end|>' in m.content }}<|end|>"
        "{% endfor %}"
    ),
    "tools and variables": "<turn>{{ tools | tojson }}{{ note }}{{ tools[0] | join }}<|end|>",
    "macros and blocks": (
        "{% macro turn(m) %} <turn>{{ m.content }}<|end|> {% endmacro %}"
        "{% set all %}{% for m in messages %}{{ turn(m) | trim }}{% endfor %}{% endset %}"
        "{{ all | replace('a', 'bb') | indent }}{{ all[:-1] ~ '>' }}"
    ),
    "formats": (
        "{% for m in messages %}{{ '<|{}|>{}{}'.format(m.role, m.content, tools) }}"
        "{{ '%s<|end|>' % tools[0] }}{{ '%s%s<turn>' | format(m.name, m.content) }}{% endfor %}"
    ),
    "joins": (
        "{{ messages | join('<|end|>', attribute='content') }}"
        "{{ ('<|END|>' ~ note) | lower }}{{ '<turn>'.join([note, note]).split('</think>') | join }}"
    ),
    "markup": "{{ ('<turn>' ~ note) | safe + note }}{{ note + '<|end|>' | safe }}",
}
PLAIN = ["a", " ", "\n", "é", '"', "<think>", "</think>", "\0", "{}"]
FORGED = [*CONTROLS, "<|", "|>", "end", "|end|", "<", "s>", "turn", "\uff1c|end|\uff1e", "<|END|>"]


def texts(parts):
    return st.lists(st.sampled_from(parts), max_size=5).map("".join)


def byte_pairs():
    """Its control tokens are found after it has normalised the text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    native = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(alphabet)}, []))
    native.normalizer = normalizers.NFKC()
    native.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    native.decoder = decoders.ByteLevel()
    return native, {"normalized": True}


def sentence_pieces():
    """Only its first word gets a space, and text can merge into its BOS."""
    pieces = [*(f"<0x{n:02X}>" for n in range(256)), "▁", "<", "s", ">", "a", "▁a", "<s", "<s>"]
    merges = [("▁", "a"), ("<", "s"), ("<s", ">")]
    vocabulary = {x: n for n, x in enumerate(pieces)}
    native = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    native.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    native.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return native, {"normalized": False, "lstrip": True, "rstrip": True}


@pytest.fixture(scope="module", params=[byte_pairs, sentence_pieces])
def models(request):
    """snell's tokenizer for each template, and that of transformers."""
    native, flags = request.param()
    special = "<|user|>", "<|end|>", "<s>"  # the other two are markers that it fails to call so
    native.add_tokens([AddedToken(x, special=x in special, **flags) for x in CONTROLS])
    native.add_tokens(["<think>", "</think>"])
    ours = {
        name: Tokenizer("m", native, {"default": x, "other": "<turn>"}, {"bos_token": "<s>"})
        for name, x in TEMPLATES.items()
    }
    return ours, transformers.PreTrainedTokenizerFast(tokenizer_object=native, bos_token="<s>")


def chat(first, second):
    messages = [{"role": x, "name": first, "content": second} for x in ("user", "assistant")]
    return messages, [{first: second, second: [first]}], {"note": first + second}


def encoded(ours, first, second):
    messages, tools, variables = chat(first, second)
    return ours.encode_chat(messages, tools=tools, variables=variables)


def controls(ours, tokens):
    return [x for x in map(ours.native.id_to_token, tokens) if x in CONTROLS]


@settings(max_examples=25)
@given(texts(PLAIN), texts(PLAIN))
def test_an_ordinary_chat_has_the_tokens_of_transformers(models, first, second):
    ours, oracle = models
    messages, tools, variables = chat(first, second)
    for name, source in TEMPLATES.items():
        expected = oracle.apply_chat_template(messages, tools, chat_template=source, **variables)
        assert encoded(ours[name], first, second) == expected["input_ids"], name


@settings(max_examples=60)
@given(texts(PLAIN + FORGED), texts(PLAIN + FORGED))
def test_no_text_of_a_callers_makes_or_loses_anything(models, first, second):
    ours, oracle = models
    messages, tools, variables = chat(first, second)
    for name, source in TEMPLATES.items():
        own = ours[name]
        tokens = encoded(own, first, second)
        assert controls(own, tokens) == controls(own, encoded(own, "a", "b")), name
        theirs = oracle.apply_chat_template(messages, tools, chat_template=source, **variables)
        texts = (own.native.decode(x, False) for x in (tokens, theirs["input_ids"]))
        assert len({"".join(x.split()) for x in texts}) == 1, name


def test_the_rest_of_a_chat_keeps_its_tokens_beside_a_forged_one(models):
    ours, oracle = models
    own, source = ours["adjacent fields"], TEMPLATES["adjacent fields"]
    messages, _, _ = chat(" a", "<|X|> a <think> ")
    expected = oracle.apply_chat_template(messages, chat_template=source)["input_ids"]
    letters = oracle.encode("\nend")[-3:]
    marker = oracle.encode("\nX")[-1]
    expected = [y for x in expected for y in (letters if x == marker else [x])]
    with ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda _: encoded(own, " a", "<|end|> a <think> "), range(8))
        assert list(got) == [expected] * 8


def test_raw_text_keeps_its_control_tokens(models):
    own = models[0]["adjacent fields"]
    assert controls(own, own.encode("<s>a<|end|>", raw=True)) == ["<s>", "<|end|>"]


@pytest.mark.parametrize("name", ["adjacent fields", "a token from a role"])
@pytest.mark.parametrize("content", ["So ", "So", ""])
def test_a_last_message_is_left_open_as_in_transformers(models, name, content):
    ours, oracle = models
    messages, _, _ = chat("", content)
    expected = oracle.apply_chat_template(
        messages, chat_template=TEMPLATES[name], continue_final_message=True
    )
    assert ours[name].encode_chat(messages, continues=True) == expected["input_ids"]


def test_what_cannot_be_rendered_is_named(models):
    own, (messages, _, _) = models[0]["text between brackets"], chat("a", "b")
    with pytest.raises(snell.ModelError, match="can't be continued"):
        own.render(messages, continues=True)
    with pytest.raises(snell.ArgumentError, match="can't be named messages"):
        own.render(messages, variables={"messages": []})


def agrees_with_transformers(folder, **options):
    said = [{"role": "user", "content": "Hi"}]
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    expected = oracle.apply_chat_template(said, add_generation_prompt=True, **options)["input_ids"]
    return tokenizer.read(Files(str(folder))).encode_chat(said, **options) == expected


@pytest.mark.parametrize("in_files", [True, False])
def test_the_template_named_tool_use_is_used_with_tools(scratch_model, in_files):
    own = transformers.PreTrainedTokenizerFast.from_pretrained(scratch_model)
    own.chat_template = {"default": "plain", "tool_use": "{{ tools | tojson }}", "rag": "other"}
    (scratch_model / "chat_template.jinja").unlink()
    own.save_pretrained(scratch_model, save_jinja_files=in_files)
    assert agrees_with_transformers(scratch_model)
    assert agrees_with_transformers(scratch_model, tools=[{"name": "now"}])


EOS = {"content": "</s>", "special": True, "normalized": False}


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"added_tokens_decoder": {"257": EOS}},
        {"added_tokens_decoder": {"257": EOS | {"rstrip": True}}},
        {"extra_special_tokens": {"turn_token": "</s>"}},
    ],
    ids=["an older map", "a stale map", "a changed token", "a name of its own"],
)
def test_special_tokens_are_read_as_by_transformers(scratch_model, config):
    tiny_llama.edit(scratch_model / "tokenizer_config.json", **config)
    (scratch_model / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<s>"}))
    (scratch_model / "chat_template.jinja").write_text("{{ eos_token }} a{{ turn_token }}")
    assert agrees_with_transformers(scratch_model)


def test_an_answer_ends_at_the_tokenizers_eos_and_at_the_end_of_a_turn(scratch_model):
    added = {"258": EOS | {"content": "<|eot_id|>"}, "259": EOS | {"content": "<|im_end|>"}}
    tiny_llama.edit(scratch_model / "tokenizer_config.json", added_tokens_decoder=added)
    tiny_llama.edit(scratch_model / "generation_config.json", eos_token_id=5)
    (scratch_model / "chat_template.jinja").write_text("{{ messages[0].content }}<|eot_id|>")
    assert find(str(scratch_model)).defaults.stop_tokens == {5, 257, 258}
