import shutil

import numpy as np
import openai
import pytest
import torch
import transformers
from support.commands import example
from support.server import Server, save

import snell

TEXTS = ["one", "a naïve text", "two"]


@pytest.mark.slow
def test_an_uploaded_encoder_agrees_with_transformers(tiny, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=264, num_hidden_layers=1, **sizes)
    bert, oracle = (
        transformers.BertModel(config).eval(),
        transformers.AutoTokenizer.from_pretrained(tiny),
    )

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bert = bert

        def forward(self, input_ids, attention_mask):
            return {**self.bert(input_ids, attention_mask)}

    given = torch.ones(1, 20, dtype=torch.int64), torch.ones(1, 20, dtype=torch.int64)
    path = save(snell.from_torch(Encoder(), given), tmp_path / "bert.snell")
    with torch.no_grad():
        means = [bert(torch.tensor([oracle(x)["input_ids"]]))[0][0].mean(0) for x in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack(means))
    with Server(tmp_path, "--device", "reference") as server:
        words = path, "--tokenizer", tiny / "tokenizer.json"
        assert "give --pooling mean or cls" in server.deploy(*words).stderr
        assert server.deploy(*words, "--pooling", "mean").returncode == 0
        for options in ({}, {"encoding_format": "float", "dimensions": 16}):
            answer = server.openai.embeddings.create(model="bert", input=TEXTS, **options)
            np.testing.assert_allclose([x.embedding for x in answer.data], expected, atol=1e-5)
        assert answer.usage.prompt_tokens == 22
        for options, problem in (
            ({"input": "x" * 20}, "more tokens than the model's 20"),
            ({"input": [264]}, "index 264 is out of range"),
            ({"input": "a", "dimensions": 8}, "have 16 dimensions"),
        ):
            with pytest.raises(openai.BadRequestError, match=problem):
                server.openai.embeddings.create(model="bert", **options)


def test_a_file_is_served_by_its_path_with_the_tokenizer_beside_it(tiny, tmp_path):
    graph, table = snell.Graph(), np.random.default_rng(0).standard_normal((264, 3), np.float32)
    tokens = graph.input("tokens", (graph.dim("length", max=30),), snell.i64)
    graph.output("y", graph.weight("table", table)[tokens].sum(0))
    name = str(save(graph, tmp_path / "bag of words.snell"))
    shutil.copy(tiny / "tokenizer.json", tmp_path / "bag of words.tokenizer.json")
    with Server(tmp_path, name, "--device", "reference") as server:
        (found,) = server.openai.embeddings.create(model=name, input="AB").data
        np.testing.assert_allclose(found.embedding, table[[256, 32, 33]].sum(0), rtol=1e-6)
        assert server.openai.models.retrieve(name).id == name
        with server.triton() as client:
            assert client.get_model_metadata(name)["inputs"][0]["name"] == "tokens"


@pytest.mark.slow
def test_minilm_from_the_example_agrees_with_transformers(tmp_path):
    (lines := tmp_path / "lines.txt").write_text("a line")
    example("embed_sentences", lines, "a query", "--program", path := tmp_path / "minilm.snell")
    model = "sentence-transformers/all-MiniLM-L6-v2"
    bert, oracle = (
        transformers.AutoModel.from_pretrained(model),
        transformers.AutoTokenizer.from_pretrained(model),
    )
    with torch.no_grad():
        means = [bert(**oracle(x, return_tensors="pt"))[0][0].mean(0) for x in TEXTS]
    with Server(tmp_path, path, "--name", "minilm") as server:
        found = [
            x.embedding for x in server.openai.embeddings.create(model="minilm", input=TEXTS).data
        ]
    np.testing.assert_allclose(found, torch.nn.functional.normalize(torch.stack(means)), atol=1e-5)
