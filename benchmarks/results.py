"""The files of results. Each holds those of one kind of machine, and another's replace them all."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path

PATH = Path(__file__).parents[1] / "docs" / "benchmarks.json"
F32 = PATH.with_name("f32.json")  # the suite's matmuls, encoders and image models
NUMBER_FORMATS = PATH.with_name("formats.json")
TRAINING = PATH.with_name("training.json")
SERVING = PATH.with_name("serving.json")
FORMAT = 1
PACKAGES = "numpy", "torch", "onnxruntime", "openvino", "llama_cpp_python"


def machine():
    from snell.backends.cpu.targets import usable_targets
    from snell.driver import settings

    cpu = platform.processor()
    if (path := Path("/proc/cpuinfo")).exists():
        fields = dict(re.findall(r"(.+?)\t+: (.*)", path.read_text()))
        if "model name" in fields:
            cpu = "{model name}, family {cpu family}, model {model}".format_map(fields)
    installed = {x.name.replace("-", "_"): x.version for x in metadata.distributions()}
    return {
        "cpu": cpu,
        "instruction_set": usable_targets()[0].isa.name,
        "threads": settings.resolve().threads,
        "packages": {name: installed.get(name) for name in PACKAGES},
    }


def read(path):
    return json.loads(Path(path).read_bytes())


def add(path, threads, section, name, result):
    heading = {"format": FORMAT, "machine": machine() | {"threads": threads}}
    whole = read(path) if Path(path).exists() else heading
    whole = whole if heading.items() <= whole.items() else heading
    rounded = json.loads(json.dumps(result), parse_float=lambda x: float(f"{float(x):.4g}"))
    whole.setdefault(section, {})[name] = rounded
    text = re.sub(r"\[[^][{}]*\]", lambda x: " ".join(x[0].split()), json.dumps(whole, indent=1))
    Path(path).write_text(text + "\n", encoding="utf-8")
