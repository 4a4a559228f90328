"""Compiling, searching, saving and loading on Windows."""

import numpy as np
import pytest
import safetensors.numpy
import torch
from support.server import lookup

import snell.llm

pytestmark = pytest.mark.slow
TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
ROWS = np.array([3, 9], np.int32)


def test_the_compiler_is_found_and_starts(script):
    script("""
        import subprocess
        from snell.backends.cpu import toolchain
        said = subprocess.check_output([toolchain.zig(), "version"], text=True)
        assert toolchain.version().startswith(said.strip())
    """)


def test_a_search_finds_kernels_that_agree_with_pytorch(script, tmp_path):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 100, 32), np.float32)
    np.savez(tmp_path / "given.npz", q=q, k=k, v=v)
    script("""
        import numpy as np, snell
        from snell.cli import maintenance
        from snell.driver import settings

        @snell.jit(budget=25, device="cpu")
        def attention(q, k, v):
            return (q @ k.mT).softmax(-1) @ v

        with np.load("given.npz") as given:
            np.save("found.npy", attention(given["q"], given["k"], given["v"]))
        (counts,) = maintenance.records(settings.resolve().cache).values()
        assert counts["tuned"]
    """)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.tensor, (q, k, v)), scale=1
    )
    np.testing.assert_allclose(np.load(tmp_path / "found.npy"), expected, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_loaded_file_is_saved_again_replaced_and_removed(script, tmp_path, device):
    lookup(tmp_path / "表.snell", TABLE)
    lookup(tmp_path / "other.snell", -TABLE)
    script(f"""
        import os, numpy as np, snell
        rows = np.array([3, 9], np.int32)
        first = snell.load("表.snell", device="{device}")
        first.save("from Windows.snell")
        snell.load("other.snell", device="{device}").save("表.snell")
        second = snell.load("表.snell", device="{device}")
        os.remove("表.snell")
        np.save("found.npy", [first(rows=rows)["y"], second(rows=rows)["y"]])
        try:
            first(rows=rows + 1)
        except IndexError as error:
            assert "index 10 is out of range" in str(error)
        else:
            raise AssertionError("a bad index was taken")
    """)
    assert (np.load(tmp_path / "found.npy") == [TABLE[ROWS] * 2, TABLE[ROWS] * -2]).all()
    saved = snell.load(tmp_path / "from Windows.snell", device="reference")
    assert (saved(rows=ROWS)["y"] == TABLE[ROWS] * 2).all()


def test_a_damaged_file_can_be_replaced_as_soon_as_it_is_refused(script, tmp_path):
    whole = lookup(tmp_path / "good.snell", TABLE).read_bytes()
    (tmp_path / "bad.snell").write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    script("""
        import os, snell
        try:
            snell.load("bad.snell")
        except snell.ProgramFileError:
            os.replace("good.snell", "bad.snell")
    """)
    assert (tmp_path / "bad.snell").read_bytes() == whole


def test_a_checkpoint_is_saved_over_the_one_that_was_loaded(script, tmp_path):
    script("""
        import numpy as np, snell, snell.checkpoint
        graph = snell.Graph()
        count = graph.state("count", np.zeros(3, np.float32))
        graph.update(count, count + 1)
        program = graph.compile(device="cpu")
        for _ in range(2):
            program()
            snell.checkpoint.save(program, "点.safetensors")
            snell.checkpoint.load(program, "点.safetensors")
    """)
    assert safetensors.numpy.load_file(tmp_path / "点.safetensors")["count"].tolist() == [2, 2, 2]


def test_a_file_is_replaced_once_another_reader_has_closed_it(script, tmp_path):
    """As when two processes share a cache or a store, or a virus scanner looks at a new file."""
    (tmp_path / "entry").write_bytes(b"old")
    script("""
        import threading
        from pathlib import Path
        from snell.store.cache import write_whole
        reader = open("entry", "rb")
        threading.Timer(0.2, reader.close).start()
        write_whole(Path("entry"), b"new")
    """)
    assert (tmp_path / "entry").read_bytes() == b"new"


def test_a_language_model_goes_on_after_its_file_is_replaced(script, tiny, tmp_path):
    snell.llm.load(tiny, device="reference", context=64).export(tmp_path / "model.snell")
    lookup(tmp_path / "other.snell", TABLE)
    script("""
        import snell, snell.llm
        model = snell.llm.load("model.snell", device="reference")
        snell.load("other.snell", device="reference").save("model.snell")
        model.export("copy.snell")
    """)
    assert (tmp_path / "model.snell").read_bytes() == (tmp_path / "other.snell").read_bytes()
    models = (snell.llm.load(x, device="reference") for x in (tiny, tmp_path / "copy.snell"))
    own, copied = ("".join(x.generate("Hi", max_tokens=8, temperature=0)) for x in models)
    assert own == copied


def test_a_file_that_is_rewritten_with_its_time_kept_has_another_stamp(script, tmp_path):
    (tmp_path / "weights").write_bytes(bytes(5 << 20))
    script("""
        import os, time
        from pathlib import Path
        from snell.store import file_stamps
        before = file_stamps.stamp(path := Path("weights"))
        with path.open("r+b") as file:
            file.seek(1000)  # between two of the samples
            file.write(b"1")
        os.utime(path, ns=(before.modified, before.modified))
        after = file_stamps.stamp(path)
        assert after.modified == before.modified and after != before
        assert abs(after.changed - time.time_ns()) < 600e9
    """)


def test_a_long_call_is_interrupted_and_a_dropped_program_frees_its_libraries(script):
    script("""
        import ctypes, gc, os, signal, threading, numpy as np, snell
        from pathlib import Path
        os.environ["SNELL_CACHE_DIR"] = "cache"
        graph = snell.Graph()
        x = graph.input("x", (graph.dim("n", max=1 << 22),))
        graph.output("y", (x[:, None] - x).sin().sum(-1))
        program = graph.compile(device="cpu")
        threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
        try:
            program(x=np.ones(1 << 22, np.float32))  # hours of work
        except KeyboardInterrupt:
            pass
        assert program(x=np.ones(3, np.float32))["y"].tolist() == [0, 0, 0]

        def loaded():
            handle_of = ctypes.windll.kernel32.GetModuleHandleW
            return sum(bool(handle_of(x.name)) for x in Path("cache/blobs").iterdir())

        before = loaded()
        del program
        gc.collect()
        assert loaded() < before
    """)
