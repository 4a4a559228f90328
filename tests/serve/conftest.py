import pytest
from support.scripted_server import ScriptedServer
from support.server import Server


@pytest.fixture(scope="session")
def talker(tiny, tmp_path_factory):
    """A server of the tiny Llama, under the name "tiny"."""
    words = "--name", "tiny", "--device", "reference", "--context", 768, "--cache-tokens", 2048
    with Server(tmp_path_factory.mktemp("talker"), tiny, *words, "--max-body", 1) as server:
        yield server


@pytest.fixture(scope="session")
def actor(tiny, tmp_path_factory):
    """A server whose model, "m", says what it is told to. It has two keys."""
    options = {"api_key": ("first", "second"), "allow_origin": ("https://App.example:443/",)}
    with ScriptedServer(tiny, tmp_path_factory.mktemp("actor"), **options) as server:
        yield server
