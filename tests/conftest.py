import os
import shutil
import signal
from pathlib import Path

import hypothesis
import pytest
from support import tiny_llama
from support.devices import CUDA, WEBGPU, on_webgpu

from snell.tensor.graph import Graph

hypothesis.settings.register_profile(
    "snell",
    derandomize=True,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("snell")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_settings(tmp_path_factory):
    """Tests neither read nor fill the user's cache, and always have a second thread."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SNELL_")]:
            patch.delenv(name)
        patch.setenv("SNELL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SNELL_THREADS", "2")
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of the test's own."""
    monkeypatch.setenv("SNELL_CACHE_DIR", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture
def compilations(monkeypatch):
    """The graphs that are compiled during the test."""
    graphs, real = [], Graph.compile
    monkeypatch.setattr(Graph, "compile", lambda x, **named: graphs.append(x) or real(x, **named))
    return graphs


@pytest.fixture(
    params=["reference", "cpu", pytest.param(CUDA, marks=pytest.mark.cuda), *map(on_webgpu, WEBGPU)]
)
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama's folder, not to be changed."""
    return tiny_llama.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def scratch_model(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "a model's [copy]"))
