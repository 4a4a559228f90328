import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from support import task_models
from support.server import Server
from support.task_models import LONG, TEXTS, encoded, noise

import snell.tasks

WRITERS = {"embedder": task_models.encoder, "reranker": task_models.classifier}
WRITERS |= {"whisper": task_models.whisper, "ctc": task_models.ctc}
SOUND = "sound.wav", encoded(noise(1.5))
pytestmark = pytest.mark.filterwarnings("ignore::snell.tasks.TruncationWarning")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: task_models.shared(x, tmp_path_factory) for name, x in WRITERS.items()}


@pytest.fixture(scope="module")
def models(folders):
    """Their own tests hold them to transformers."""
    return {name: snell.tasks.load(x, device="reference") for name, x in folders.items()}


@pytest.fixture(scope="module")
def server(folders, models, tmp_path_factory):
    """It starts warm, so it runs though PyTorch and transformers can't be imported."""
    home = tmp_path_factory.mktemp("server")
    blocker = "import sys; sys.modules.update(torch=None, transformers=None)"
    (home / "sitecustomize.py").write_text(blocker)
    names = (x for name in folders for x in ("--name", name))
    words = *folders.values(), *names, "--device", "reference", "--max-seconds", 10
    with Server(home, *words, PYTHONPATH=task_models.path_with(home)) as server:
        yield server


def test_embeddings_come_as_floats_or_base64(server, models):
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 5}):
        answer = server.openai.embeddings.create(model="embedder", input=TEXTS, **options)
        expected = models["embedder"].embed(TEXTS, dimensions=options.get("dimensions"))
        np.testing.assert_allclose([x.embedding for x in answer.data], expected, atol=1e-5)
    (found,) = server.openai.embeddings.create(model="embedder", input=[0, 4, 2]).data
    np.testing.assert_allclose(found.embedding, models["embedder"].embed("a"), atol=1e-5)
    assert server.http.post("/v1/embeddings", json={"input": "ab"}).json()["usage"] == {
        "prompt_tokens": 4,
        "total_tokens": 4,
    }


def test_a_long_text_is_embedded_only_if_it_may_be_cut(server, models):
    with pytest.raises(openai.BadRequestError, match="text 2 has more tokens") as caught:
        server.openai.embeddings.create(model="embedder", input=["a", LONG])
    assert caught.value.code == "context_length_exceeded"
    for extra, text in (({"truncate": True}, LONG), ({"truncate_prompt_tokens": 6}, "word")):
        answer = server.openai.embeddings.create(model="embedder", input=LONG, extra_body=extra)
        np.testing.assert_allclose(
            answer.data[0].embedding, models["embedder"].embed(text), atol=1e-5
        )


def test_requests_at_the_same_time_get_their_own_answers(server, models):
    requests = [[f"{n} " * (1 + k % 9) for k in range(1 + n % 3 * 40)] for n in range(12)]
    create = server.openai.embeddings.create
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda x: create(model="embedder", input=x), requests))
    for texts, answer in zip(requests, answers, strict=True):
        found = [x.embedding for x in answer.data]
        np.testing.assert_allclose(found, models["embedder"].embed(texts), atol=1e-5)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/rerank", {"model": "reranker", "documents": [{"text": x, "id": 1} for x in TEXTS]}),
        ("/v2/rerank", {"top_n": 2, "max_tokens_per_doc": 4096}),
        ("/rerank", {"top_n": 99, "truncate_prompt_tokens": -1, "return_documents": None}),
    ],
)
def test_reranking_gives_the_best_first(server, models, route, fields):
    answer = server.http.post(route, json={"query": "Who?", "documents": TEXTS} | fields).json()
    logits = models["reranker"].score("Who?", TEXTS)
    best = np.argsort(-logits)[: fields.get("top_n")]
    assert [(x["index"], x["document"]["text"]) for x in answer["results"]] == [
        (n, TEXTS[n]) for n in best
    ]
    scores = [x["relevance_score"] for x in answer["results"]]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[best])), atol=1e-5)


def test_a_long_document_is_cut_with_a_warning(server, models):
    def rerank(**fields):
        body = {"query": "q", "documents": [LONG], "raw_scores": True, "return_documents": False}
        return server.http.post("/v1/rerank", json=body | fields).json()

    for fields, text in (({}, LONG), ({"max_tokens_per_doc": 6}, "word wo")):
        score = pytest.approx(models["reranker"].score("q", [text])[0], abs=1e-5)
        assert rerank(**fields)["results"] == [{"index": 0, "relevance_score": score}]
    assert "text 1 has more tokens" in rerank()["meta"]["warnings"][0]
    assert rerank(truncation=False)["error"]["code"] == "context_length_exceeded"


def test_a_transcript_comes_in_each_of_openais_formats(server, models):
    def create(form, **options):
        transcriptions = server.openai.audio.transcriptions
        return transcriptions.create(model="whisper", file=SOUND, response_format=form, **options)

    plain, timed = (models["whisper"].transcribe(SOUND[1], timestamps=x) for x in (False, True))
    assert create("json").text == create("text").strip() == plain.text != ""
    assert (create("srt"), create("vtt")) == (timed.srt(), timed.vtt())
    verbose = create("verbose_json", timestamp_granularities=["segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert [(x.start, x.end, x.text) for x in verbose.segments] == [
        (x.start, x.end, x.text) for x in timed.segments
    ]
    *deltas, done = create("json", stream=True)
    assert "".join(x.delta for x in deltas) == done.text == plain.text
    assert create("verbose_json", language="de").language == "german"
    translation = server.openai.audio.translations.create(model="whisper", file=SOUND)
    assert translation.text == models["whisper"].transcribe(SOUND[1], translate=True).text


def test_a_ctc_model_gives_the_times_of_words(server, models):
    answer = server.openai.audio.transcriptions.create(
        model="ctc", file=SOUND, response_format="verbose_json", timestamp_granularities=["word"]
    )
    assert [x.word for x in answer.words] == models["ctc"].transcribe(SOUND[1]).text.split() != []


@pytest.mark.parametrize(
    ("fields", "data", "problem"),
    [
        ({}, b"not sound", "can't be read as sound"),
        ({}, SOUND[1][:9000], "cut short"),
        ({}, encoded(np.zeros(200_000), "flac", "flac"), "limit of 10 s"),
        ({}, None, "file is needed"),
        ({"model": ""}, SOUND[1], "model is needed"),
        ({"model": "embedder"}, SOUND[1], "use /v1/embeddings"),
        ({"language": "xx"}, SOUND[1], "no language 'xx'"),
        ({"temperature": "nan"}, SOUND[1], "temperature"),
        ({"response_format": "diarized_json"}, SOUND[1], "response_format"),
        ({"timestamp_granularities[]": "word"}, SOUND[1], "not of words"),
        ({"beam_size": "5"}, SOUND[1], "beam_size isn't supported"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_upload_is_a_400(server, fields, data, problem):
    files, fields = data and {"file": ("a.wav", data)}, {"model": "whisper"} | fields
    answer = server.http.post("/v1/audio/transcriptions", data=fields, files=files)
    assert answer.status_code == 400
    assert problem in answer.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"--b\r\nnonsense", b"--b\r\n\xff: 1\r\n\r\n\r\n--b--"])
def test_a_malformed_form_is_a_400(server, body):
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    answer = server.http.post("/v1/audio/transcriptions", content=body, headers=headers)
    assert answer.status_code == 400


def test_each_model_is_listed_and_metered(server):
    assert [x.id for x in server.openai.models.list()] == list(WRITERS)
    server.openai.embeddings.create(model="embedder", input="a")
    assert server.metric("prompt_tokens_total", model="embedder") >= 3
    assert "inference_count" in server.http.get("/v2/models/embedder/stats").text


@pytest.mark.parametrize(
    ("route", "body", "status", "problem"),
    [
        ("embeddings", {"model": "reranker", "input": "a"}, 400, "use /v1/rerank"),
        ("embeddings", {"model": "absent", "input": "a"}, 404, "no model"),
        ("embeddings", {"input": [999]}, 400, "no token 999"),
        ("embeddings", {"input": [[]]}, 400, "no tokens"),
        ("embeddings", {"input": "\ud800"}, 400, "valid Unicode"),
        ("embeddings", {"input": "a", "dimensions": 0}, 400, "from 1 to 16"),
        ("embeddings", {"input": "abc", "truncate_prompt_tokens": 2}, 400, "no room"),
        ("rerank", {"query": "a", "documents": []}, 400, "documents"),
        ("rerank", {"query": "a", "documents": [{"image": "b"}]}, 400, "text"),
        ("completions", {"model": "whisper", "prompt": "a"}, 400, "use /v1/audio"),
    ],
)
def test_a_bad_request_names_its_fault(server, route, body, status, problem):
    headers = {"Content-Type": "application/json"}
    answer = server.http.post(f"/v1/{route}", content=json.dumps(body), headers=headers)
    assert answer.status_code == status
    assert problem in answer.json()["error"]["message"]
