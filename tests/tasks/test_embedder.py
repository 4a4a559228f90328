import json
import shutil
import warnings

import hypothesis
import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import task_models
from support.task_models import LONG, TEXTS, write_json

from snell import ArgumentError, ModelError
from snell.models import hub
from snell.tasks import Embedder, TruncationWarning, building
from snell.tasks.texts.batches import CALL_TOKENS, batches
from snell.tasks.traced import MOST_TEXTS

MODES = "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
PROMPTS = {"query": "Q: ", "document": "a doc "}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return task_models.shared(task_models.encoder, tmp_path_factory)


@pytest.fixture
def folder(bert):
    """Files may be put beside the model's own, which keeps its trace."""
    own = set(bert.iterdir())
    yield bert
    for path in set(bert.iterdir()) - own:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def add_modules(folder, *after, **settings):
    """In the layout of today's sentence-transformers."""
    whole = SentenceTransformer(modules=[modules.Transformer(str(folder)), *after], **settings)
    whole.save(str(saved := folder / "saved"), create_model_card=False)
    for path in (x for x in saved.iterdir() if not (folder / x.name).exists()):
        path.rename(folder / path.name)


def add_old_modules(folder, *kinds, **flags):
    paths = ["", *(f"{n}_{kind}" for n, kind in enumerate(kinds, 1))]
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(zip(paths, ("Transformer", *kinds), strict=True))
    ]
    write_json(folder / "modules.json", listed)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 16} | flags)


def assert_agrees(folder, texts=TEXTS, device="reference", **options):
    ours = Embedder(folder, device=device).embed(texts, **options)
    theirs = SentenceTransformer(str(folder), device="cpu").encode(texts, **options)
    np.testing.assert_allclose(ours, theirs, atol=2e-5, rtol=1e-4)
    return ours


def test_a_plain_checkpoint_is_pooled_by_its_mean(bert):
    vectors, model = assert_agrees(bert), Embedder(bert, device="reference")
    np.testing.assert_allclose(model.embed(TEXTS[0]), vectors[0], atol=1e-5)
    assert model.embed([]).shape == (0, model.dimensions) == (0, 16)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_agrees_with_and_without_the_prompt(folder, include_prompt):
    pooling = modules.Pooling(16, MODES[::-1], include_prompt=include_prompt)
    add_modules(folder, pooling, prompts=PROMPTS, default_prompt_name="document")
    for options in ({}, {"prompt_name": "query"}, {"prompt": "mine:"}, {"prompt": ""}):
        assert_agrees(folder, **options)


def test_the_layers_after_pooling_agree(folder):
    activations = torch.nn.GELU, torch.nn.ReLU, torch.nn.SiLU, torch.nn.Sigmoid, torch.nn.Identity
    layers = [
        modules.Dense(16, 16, activation_function=x(), use_residual=True) for x in activations
    ]
    layers += modules.Dense(16, 12, bias=False, use_residual=True), modules.LayerNorm(12)
    layers = [task_models.randomised(x) for x in layers]
    after = modules.Pooling(16), *layers, modules.Dropout(), modules.Normalize()
    add_modules(folder, *after, truncate_dim=9)
    assert assert_agrees(folder).shape == (len(TEXTS), 9)
    oracle = SentenceTransformer(str(folder))
    expected = oracle.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    found = Embedder(folder, device="reference").embed(TEXTS, dimensions=5)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_old_layout_agrees_however_an_editor_saved_it(folder):
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}
    add_old_modules(folder, "Pooling", "Normalize", pooling_mode_mean_tokens=True, **flags)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12, "do_lower_case": True})
    with pytest.warns(TruncationWarning, match="text 3 has more tokens than the 12"):
        vectors = assert_agrees(folder)
    np.testing.assert_allclose(vectors[0], vectors[4], atol=1e-6)  # they differ only in case
    for name in ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=1)
        (folder / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    again = Embedder(folder, device="reference").embed(TEXTS[0])
    np.testing.assert_allclose(again, vectors[0], atol=1e-6)


def test_a_long_text_is_cut_with_a_warning_or_else_refused(bert):
    with pytest.warns(TruncationWarning, match="texts 2, 3 have more tokens than the 48"):
        vectors = assert_agrees(bert, ["short", LONG, " " * 5000 + LONG])
    model = Embedder(bert, device="reference")
    with pytest.warns(TruncationWarning):
        np.testing.assert_allclose(model.embed(LONG * 20_000), vectors[1], atol=1e-5)
    with pytest.raises(ArgumentError, match="text 1 has more tokens"):
        model.embed(LONG, truncate=False)


def test_a_quantised_model_is_close_to_the_exact_one(bert):
    exact, rounded = (Embedder(bert, quant=x, device="reference") for x in ("none", "bf16"))
    assert 0 < np.abs(exact.embed(TEXTS) - rounded.embed(TEXTS)).max() < 0.05


@pytest.mark.parametrize(
    ("texts", "options", "problem"),
    [
        (["a", 3], {}, "text 2 must be a string"),
        (7, {}, "list of strings"),
        ("\ud800", {}, "isn't valid Unicode"),
        ("a", {"dimensions": 17}, "from 1 to 16"),
        ("a", {"prompt_name": "query"}, "no prompt named 'query'"),
        ("a", {"prompt": "x", "prompt_name": "y"}, "not both"),
    ],
)
def test_bad_arguments_are_refused(bert, texts, options, problem):
    with pytest.raises(ArgumentError, match=problem):
        Embedder(bert, device="reference").embed(texts, **options)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("modules.json", {"type": 1}, "must list modules"),
        ("modules.json", [{"type": "own.Model", "path": ""}], "never runs code"),
        ("modules.json", [{"type": "sentence_transformers.X", "path": "../y"}], "outside its own"),
        ("modules.json", [{"type": "sentence_transformers.BoW", "path": ""}], "a module BoW"),
        ("modules.json", [{"type": "sentence_transformers.Transformer", "path": ""}], "no Pooling"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "is 'median'"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length in"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"config_args": {"model_type": "own"}}, "never runs code"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "which it lacks"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "`snell rerank`"),
    ],
)
def test_files_that_cant_be_followed_are_refused(folder, name, value, problem):
    add_old_modules(folder, "Pooling")
    write_json(folder / name, value)
    with pytest.raises(ModelError, match=problem):
        Embedder(folder, device="reference")


def test_a_model_that_is_cached_without_its_modules_is_refused(bert, monkeypatch):
    def unreachable(_, name, __):
        raise hub.UnreachableError(f"there is no cached copy of {name}")

    listing = frozenset({"modules.json", *(x.name for x in bert.iterdir())})
    monkeypatch.setattr(hub, "snapshot", lambda _: (bert, listing))
    monkeypatch.setattr(hub, "download", unreachable)
    refused = pytest.raises(ModelError, match=r"can't run without its modules\.json")
    with pytest.warns(UserWarning, match="no cached copy"), refused:
        Embedder("owner/name", device="reference")


def test_a_trace_that_disagrees_is_an_error_and_no_code_of_the_models_runs(
    bert, tmp_path, monkeypatch
):
    folder = shutil.copytree(bert, tmp_path / "copy")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    maps = {"AutoModel": "own.A", "AutoConfig": "own.B", "AutoTokenizer": ["own.C", "own.C"]}
    for path in (folder / "config.json", folder / "tokenizer_config.json"):
        write_json(path, json.loads(path.read_text()) | {"auto_map": maps})
    replay = building.replay
    monkeypatch.setattr(building, "replay", lambda *x: {"result": replay(*x)["result"] * 1.01})
    with pytest.raises(ModelError, match="disagrees with transformers"):
        Embedder(folder, device="reference")
    assert not (tmp_path / "ran").exists()


@hypothesis.given(st.lists(st.integers(1, 300), max_size=200), st.booleans())
@hypothesis.settings(max_examples=40)
def test_batches_hold_each_text_once_within_their_limits(lengths, can_pad):
    found = list(batches(lengths, 256, can_pad))
    assert sorted(n for batch in found for n in batch) == list(range(len(lengths)))
    for own in ([lengths[n] for n in batch] for batch in found):
        assert len(own) == 1 or (len(own) * max(own) <= 256 and len(own) <= MOST_TEXTS)
        assert len(own) * max(own) - sum(own) <= CALL_TOKENS * can_pad


_DECODER = {"num_key_value_heads": 1, "head_dim": 8}
ARCHITECTURES = {
    "mpnet": {},
    "xlm-roberta": {},
    "distilbert": {"hidden_dim": 24},
    "modernbert": {"num_hidden_layers": 2, "local_attention": 8},
    "qwen3": _DECODER,
    "gemma3_text": _DECODER | {"use_bidirectional_attention": True, "sliding_window": 8},
    "nomic_bert": {},
    "deberta-v2": {
        "relative_attention": True,
        "position_buckets": 8,
        "pos_att_type": ["c2p", "p2c"],
    },
    "t5": {"d_ff": 24, "d_kv": 8},
    "convbert": {"embedding_size": 16},  # its convolutions would read any padding
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_an_architecture_agrees_at_every_length(family, tmp_path):
    tokenizer = task_models.letters(has_types=False, model_max_length=46)
    folder = task_models.encoder(tmp_path, family, tokenizer=tokenizer, **ARCHITECTURES[family])
    add_modules(folder, modules.Pooling(16, ("mean", "lasttoken")))
    texts, oracle = [*TEXTS, LONG], SentenceTransformer(str(folder))
    with pytest.warns(TruncationWarning):
        found = Embedder(folder).embed(texts)
    np.testing.assert_allclose(found, oracle.encode(texts, batch_size=1), atol=5e-5, rtol=1e-4)


@pytest.mark.slow
def test_a_model_that_cant_be_traced_is_refused_with_its_operator_and_line(tmp_path):
    with pytest.raises(ModelError, match=r"aten\._fft_c2c.*\n  at .*modeling_fnet\.py:\d+"):
        Embedder(task_models.encoder(tmp_path, "fnet"), device="reference")


@pytest.mark.slow
def test_a_language_model_embeds_through_its_chat_template(tmp_path):
    template = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}.[SEP]{% endfor %}"
    tokenizer = task_models.letters(has_types=False, chat_template=template)
    kind = transformers.AutoModelForCausalLM
    task_models.encoder(tmp_path / "plain", "qwen3", kind, tokenizer, **_DECODER)
    SentenceTransformer(str(tmp_path / "plain")).save(str(tmp_path / "saved"))
    for name in ("plain", "saved"):
        with pytest.warns(TruncationWarning):
            assert_agrees(tmp_path / name, [*TEXTS, LONG], prompt="Find")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_a_real_model_agrees(model):
    with warnings.catch_warnings(action="ignore", category=TruncationWarning):
        assert_agrees(model, [*TEXTS, "  spaces \n around\t", "a [SEP] <s> b", LONG * 9], "cpu")
