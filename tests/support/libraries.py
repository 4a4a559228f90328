"""Libraries that `snell build` makes, and ways to call them."""

import ctypes
from pathlib import Path

import numpy as np

import snell
from snell.driver import settings
from snell.driver.saving import Saved
from snell.library import building
from snell.library.platforms import Platform
from support.compiling import normal


def graph(seed=0):
    """With a dim, a gather, a check, a state, a loop, and an output that is read back."""
    g = snell.Graph()
    s = g.dim("s", max=100)
    x, ids = g.input("x", (s, 64)), g.input("ids", (s,), snell.i64)
    count = g.state("count", np.linspace(0, 1, 35, dtype="f4"))
    g.require(x < 1e6, 'x is "small"')
    y = (
        x @ g.weight("w", normal(64, 35, seed=seed)) + g.weight("e", normal(10, 35))[ids] + count
    ).tanh()
    g.output("y", y)
    g.output("total", snell.scan(lambda h, row: ((h + row).sin(), None), count, y)[0] + y.mean(0))
    g.update(count, count * 2)
    return g


def feed(rows):
    return {"x": normal(rows, 64, seed=rows) / 8, "ids": np.arange(rows) % 10}


def build(graphs, folder, target=None, name="tiny", **options):
    folder.mkdir(exist_ok=True)
    snell.compile(graphs, device="reference").save(path := folder / "saved.snell")
    saved, request = Saved(path), building.Request(name, Platform.named(target), **options)
    return building.build(saved.functions, saved.winners, request, settings.resolve(), folder)


class Library:
    """Through ctypes, with each entry point's arguments in the order of the header."""

    def __init__(self, folder, name="tiny", threads=2):
        self.native, self.name = ctypes.CDLL(str(Path(folder, f"lib{name}.so"))), name
        self["open"].restype, self["error"].restype = ctypes.c_void_p, ctypes.c_char_p
        self.handle = ctypes.c_void_p(self["open"](bytes(Path(folder, f"{name}.weights")), threads))
        if not self.handle:
            raise OSError(self["error"]().decode())

    def __getitem__(self, function):
        return getattr(self.native, f"{self.name}_{function}")

    def __call__(self, *arguments, entry="main"):
        own = (
            ctypes.c_int64(x) if isinstance(x, int) else ctypes.c_void_p(x.ctypes.data)
            for x in arguments
        )
        if self[entry](self.handle, *own):
            raise ValueError(self["error"]().decode())

    def close(self):
        self["close"](self.handle)
