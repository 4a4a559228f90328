import http.server
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time

import pytest
from support import tiny_llama
from support.commands import SNELL, refusal, run

import snell.llm


def test_version():
    assert run("--version").stdout == f"snell {snell.__version__}\n"


def test_generate_streams_the_text_that_it_reports(tiny):
    words = (
        "generate",
        tiny,
        "--prompt",
        "[bold]hi",
        "--max-tokens",
        9,
        "--temperature",
        0.7,
        "--seed",
        3,
    )
    answer = json.loads(run(*words, "--json").stdout)
    assert len(answer["token_ids"]) == 9
    assert run(*words).stdout == answer["text"] + "\n"


def test_bench_reports_both_rates(tiny):
    rates = json.loads(
        run(
            "bench", tiny, "--prompt-tokens", 40, "--gen-tokens", 5, "--depth", 600, "--json"
        ).stdout
    )
    assert rates["prefill_tokens_per_s"] > 0 < rates["decode_tokens_per_s"]


@pytest.mark.slow
def test_ctrl_c_while_tuning_keeps_what_was_measured(tiny, cache):
    process = subprocess.Popen(
        [*SNELL, "tune", tiny, "--budget", "600"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )

    def trials():
        records = (json.loads(path.read_text()) for path in cache.glob("records/*/*.json"))
        return {label for record in records for label in record["value"]["trials"]}

    while len(measured := trials()) < 12 and process.poll() is None:  # a few rounds
        time.sleep(0.2)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert "Searching" in errors
    assert "kept" in errors
    assert "Traceback" not in errors
    assert trials() >= measured


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "'unheard_of'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "xielu"}, "hidden_act"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "axial", "factor": 4}}, "'axial'"),
        (
            {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}},
            "partial_rotary_factor",
        ),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"intermediate_size": 128}, "gate_proj.weight has shape (96, 64)"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"intermediate_size": 10**9}, "GiB of memory"),
    ],
)
def test_an_unsupported_config_is_named(scratch_model, changes, message):
    tiny_llama.edit(scratch_model / "config.json", **changes)
    with pytest.raises(snell.SnellError, match=re.escape(message)):
        snell.llm.load(scratch_model)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda x: x[:-100], "model.safetensors is truncated"),
        ("model.safetensors", lambda x: x[:20], "model.safetensors is truncated"),
        (
            "model.safetensors",
            lambda _: b"version https://git-lfs.github.com/spec/v1\n",
            "Git LFS pointer",
        ),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", lambda x: x[:50], "isn't valid JSON"),
        ("generation_config.json", lambda _: b'{"do_sample": "false"}', "do_sample"),
        ("tokenizer.json", lambda _: b"{}", "tokenizer.json"),
        (
            "chat_template.jinja",
            lambda _: b"{{ ''.__class__.__mro__[1].__subclasses__() }}",
            "unsafe",
        ),
    ],
)
def test_a_damaged_file_is_named(scratch_model, name, damage, message):
    path = scratch_model / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert message in refusal("generate", scratch_model, "--prompt", "hi")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--raw", "--context", 10), "the prompt has 12 tokens, and the context holds 10"),
        (("--context", 5000), "from 1 to 1024"),
        (("--quant", "q3"), "q8_0, q4_0"),
        (("--temperature", -1), "temperature"),
        (("--device", "tpu"), "no device 'tpu'"),
    ],
)
def test_a_bad_option_is_named(tiny, words, message):
    assert message in refusal("generate", tiny, "--prompt", "hello world", *words)


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the Hub does for a model that is gated, unknown or out of order."""

    def do_GET(self):
        kind = next(x for x in ("gated", "unknown", "forbidden") if x in self.path)
        self.send_response({"gated": 401, "unknown": 401, "forbidden": 403}[kind])
        if kind != "forbidden":
            self.send_header("X-Error-Code", "GatedRepo" if kind == "gated" else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "NO_PROXY": "*",
        }
        server.shutdown()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("owner/gated", "owner/gated is gated"),
        ("owner/unknown", "owner/unknown was not found"),
        ("owner/forbidden", "HTTP 403"),
        ("not a/valid/id", "neither a folder nor a Hub id"),
        ("./missing", "there is no folder ./missing"),
    ],
)
def test_a_model_that_cannot_be_had_is_named(hub, model, message):
    assert message in refusal("generate", model, "--prompt", "hi", **hub)


def test_without_a_network_only_a_cached_model_runs(hub, tiny, tmp_path):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        offline = hub | {"HF_ENDPOINT": f"http://127.0.0.1:{unanswered.getsockname()[1]}"}
        words = "generate", "owner/model", "--prompt", "hi", "--max-tokens", 2, "--json"
        assert "no cached copy of owner/model (config.json), and the network" in refusal(
            *words, **offline
        )
        assert "HF_HUB_OFFLINE" in refusal(*words, **offline, HF_HUB_OFFLINE="1")
        repository, commit = tmp_path / "hf" / "hub" / "models--owner--model", "1" * 40
        for part in ("refs", "snapshots"):
            (repository / part).mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        (repository / "snapshots" / commit).symlink_to(tiny)
        assert len(json.loads(run(*words, **offline).stdout)["token_ids"]) == 2
