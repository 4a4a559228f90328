import hypothesis
import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer import modules
from support import task_models
from support.task_models import LONG, TEXTS

import snell.tasks
from snell import ModelError
from snell.tasks import Embedder, Reranker, Transcriber, TruncationWarning

QUERY = "Who sat?"
DECODER = {"num_key_value_heads": 1, "head_dim": 8}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return task_models.shared(task_models.classifier, tmp_path_factory)


@pytest.fixture(scope="module")
def reranker(folder):
    return snell.tasks.load(folder, device="reference")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def assert_agrees(model, ours, texts=(*TEXTS, LONG), **options):
    with pytest.warns(TruncationWarning):
        found = ours.score(QUERY, texts, **options)
    pairs, oracle = [(QUERY, x) for x in texts], CrossEncoder(str(model))
    expected = oracle.predict(pairs, activation_fn=torch.nn.Identity(), **options)
    np.testing.assert_allclose(found, expected, atol=5e-5, rtol=1e-4)


def test_scores_are_the_logits_in_the_order_given(folder, reranker):
    assert_agrees(folder, reranker)
    assert_agrees(folder, reranker, prompt="Q: ")


@hypothesis.given(first=st.integers(1, 90), second=st.integers(1, 90), most=st.integers(5, 48))
def test_a_pair_is_cut_as_transformers_cuts_it(reranker, tokenizer, first, second, most):
    query, text = ("abcdefg" * 13)[:first], ("ABCDE" * 18)[:second]
    (ours,) = reranker._encoder.reader.limited_to(most).pairs(query, [text], "")
    theirs = tokenizer(query, text, truncation="longest_first", max_length=most)
    assert (ours.ids, ours.types) == (theirs["input_ids"], theirs["token_type_ids"])
    assert ours.is_cut == (first + second + 3 > most)


def test_a_model_for_another_job_is_refused(folder, tiny):
    for kind in (Embedder, Transcriber):
        with pytest.raises(ModelError, match="it is a model for `snell rerank`"):
            kind(folder)
    with pytest.raises(ModelError, match="can't rerank: it is a LlamaForCausalLM"):
        Reranker(tiny)
    with pytest.raises(ModelError, match=r"try `snell\.llm\.load`"):
        snell.tasks.load(tiny)


@pytest.mark.slow
def test_a_classifier_with_several_labels_is_refused(tmp_path):
    with pytest.raises(ModelError, match="a classifier with 3 labels"):
        Reranker(task_models.classifier(tmp_path, num_labels=3), device="reference")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [("xlm-roberta", {}), ("modernbert", {"classifier_pooling": "mean"}), ("qwen3", DECODER)],
)
def test_an_architecture_agrees(family, settings, tmp_path):
    tokenizer = task_models.letters(has_types=False, model_max_length=46)
    task_models.classifier(tmp_path, family, tokenizer=tokenizer, **settings)
    assert_agrees(tmp_path, Reranker(tmp_path))


@pytest.mark.slow
def test_a_reranker_that_pools_agrees(tmp_path):
    first = modules.Transformer(str(task_models.encoder(tmp_path / "bert")))
    score = modules.Dense(16, 1, activation_function=None, module_output_name="scores")
    whole = CrossEncoder(modules=[first, modules.Pooling(16, "cls"), score])
    whole.save(str(saved := tmp_path / "saved"), create_model_card=False)
    assert_agrees(saved, snell.tasks.load(saved, device="reference"))


@pytest.mark.slow
def test_a_language_model_that_answers_yes_or_no_agrees(tmp_path):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}[SEP]ok?"
    tokenizer = task_models.letters(has_types=False, chat_template=template)
    tokenizer.add_tokens(["yes", "no"])
    task_models.encoder(tmp_path, "qwen3", transformers.AutoModelForCausalLM, tokenizer, **DECODER)
    CrossEncoder(str(tmp_path)).save(str(saved := tmp_path / "saved"), create_model_card=False)
    assert_agrees(saved, Reranker(saved, device="reference"), prompt="Judge")


@pytest.mark.slow
def test_a_real_model_agrees():
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert_agrees(model, Reranker(model), (*TEXTS, LONG * 9))
