"""WebAssembly modules, in Node."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from support import libraries
from support.libraries import build, feed

NODE = shutil.which("node")
SCRIPT = """
import { readFileSync } from "node:fs";
import { open } from "./tiny.mjs";
const model = await open(), results = [];
for (const given of JSON.parse(readFileSync(0))) {
  try {
    const outputs = Object.values(given ? model.main(given) : (model.reset(), {}));
    results.push(outputs.map(({ data, shape }) => ({ data: [...data], shape })));
  } catch (error) {
    results.push(error.message);
  }
}
results.push(await open({ weights: new Uint8Array(99) }).catch((error) => error.message));
console.log(JSON.stringify(results));
"""


def in_javascript(arrays):
    return {name: {"data": x.ravel().tolist(), "shape": x.shape} for name, x in arrays.items()}


@pytest.mark.skipif(not NODE, reason="this test needs Node")
def test_a_module_runs_keeps_state_and_names_what_it_refuses(tmp_path):
    build(libraries.graph(), tmp_path, "wasm32")
    (tmp_path / "script.mjs").write_text(SCRIPT)
    good = [feed(1), feed(100), None, feed(7)]
    bad = {
        "dim s is 101, past its maximum of 100": feed(101),
        "input ids has 2 elements in shape [2], and must have shape [3]": feed(3)
        | {"ids": np.arange(2)},
        "input ids must be { data, shape }": {"x": feed(1)["x"]},
        "there is no input other": feed(1) | {"other": np.ones(1)},
        "index 10 is out of range for size 10": feed(1) | {"ids": np.array([10])},
    }
    calls = json.dumps([x and in_javascript(x) for x in (*good, *bad.values())])
    text = subprocess.check_output([NODE, "script.mjs"], cwd=tmp_path, input=calls.encode())
    results, program = iter(json.loads(text)), libraries.graph().compile(device="reference")
    for given, outputs in zip(good, results, strict=False):
        expected = program(**given).values() if given else program.reset() or []
        for got, own in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(np.reshape(got["data"], got["shape"]), own, atol=1e-4)
    for words, message in zip([*bad, "isn't a file of weights"], results, strict=True):
        assert words in message
