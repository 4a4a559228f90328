import pytest
from support.server import Server


@pytest.fixture(scope="session")
def talker(tiny, tmp_path_factory):
    """A server of the tiny Llama, under the name "tiny"."""
    words = "--name", "tiny", "--device", "reference", "--context", 768, "--cache-tokens", 2048
    with Server(tmp_path_factory.mktemp("talker"), tiny, *words, "--max-body", 1) as server:
        yield server
