"""Runs a GPU's tests and then the benchmarks, stage by stage, and writes a report.

It needs no network, and installs nothing outside its own folder. A stage that has passed isn't run
again, and one that was cut short goes on from the kernels and tuning records that it left.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
LONGEST_STAGE = 470  # seconds
MOST_WORKERS = 8  # each has a context on the GPU
TESTS = {  # each stage's folders in tests/
    "ops": ["tensor", "nn", "autograd", "fft", "linalg"],
    "schedules": ["backends", "schedulers"],
    "runtime": ["runtime", "store", "tuning", "interop"],
    "models": ["llm", "quantisation"],
    "random": ["compiler"],
}
BENCHMARKS = {  # each stage's benchmark, and its seconds of search
    "matmul": ("matmul", 20),
    "attention": ("attention", 30),
    "llama-untuned": ("llama", 0),
    "llama": ("llama", 90),
}
STAGES = [*TESTS, *BENCHMARKS]


def unpack(bundle: Path, site: Path) -> None:
    """The host's own copy of a package is used where it has one."""
    for packed in bundle.glob("*.zip"):
        try:
            metadata.version(packed.name.partition("-")[0])
        except metadata.PackageNotFoundError:
            with zipfile.ZipFile(packed) as archive:
                archive.extractall(site)


def test_paths(stage: str, bundle: Path) -> list[str]:
    folders = [f"tests/{name}/" for name in TESTS[stage]]
    if not (listed := bundle / "tests.txt").exists():
        return folders
    return [x for x in listed.read_text().splitlines() if x.startswith(tuple(folders))]


def command(stage: str, device: str, bundle: Path) -> list[str]:
    if stage in TESTS:
        workers = str(min(os.cpu_count() or 1, MOST_WORKERS))
        marker = device.partition(":")[0] + " and not slow" * ("emulated" in device)
        options = ["-q", "--tb=short", "-n", workers, "--dist=worksteal", "-m", marker]
        return ["-m", "pytest", *options, *test_paths(stage, bundle)]
    name, budget = BENCHMARKS[stage]
    sizes = (
        ["--small", f"--budget={min(budget, 5)}"]
        if "emulated" in device
        else [f"--budget={budget}"]
    )
    return ["benchmarks/gpu.py", name, f"--device={device}", *sizes]


def run(stage: str, device: str, out: Path, bundle: Path) -> dict:
    paths = [str(ROOT / "src"), str(out / "site"), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "SNELL_CACHE_DIR": str(out / "cache"),
        "HF_HUB_OFFLINE": "1",
    }
    if device.startswith("cuda"):
        environment["TEST_CUDA_DEVICE"] = device
    log, start, words = out / f"{stage}.log", time.monotonic(), command(stage, device, bundle)
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, *words],
            cwd=ROOT,
            env=environment,
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
        try:
            status = "failed" if process.wait(LONGEST_STAGE) else "passed"
        except subprocess.TimeoutExpired:
            status = "cut short"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    lines = log.read_text(errors="replace").splitlines()
    result = {"device": device, "status": status, "seconds": round(time.monotonic() - start)}
    result |= {
        "command": " ".join(["python", *words]),
        "tail": lines[-1 if status == "passed" else -30 :],
    }
    if stage in BENCHMARKS and status == "passed":
        result["figures"] = json.loads(next(x for x in reversed(lines) if x.startswith("{")))
    return result


def report(results: dict[str, dict], device: str) -> str:
    lines = [f"# snell on {device}", ""]
    if "emulated" in device:
        lines += ["This is a rehearsal on the emulator. None of its times is a GPU's.", ""]
    for stage in STAGES:
        if (result := results.get(stage)) is None:
            lines += [f"## {stage}: not run", ""]
            continue
        lines += [
            f"## {stage}: {result['status']} in {result['seconds']} s",
            "",
            f"`{result['command']}`",
            "",
        ]
        figures = dict(result.get("figures", {}))
        text = figures.pop("kernels", "") if figures else "\n".join(result["tail"])
        lines += [
            f"- {name}: {x if isinstance(x, str) else f'{x:.4g}'}" for name, x in figures.items()
        ]
        lines += ["", "```", text, "```", ""] if text else [""]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(STAGES)}; by default all")
    parser.add_argument("--device", default="cuda", help="a CUDA device, or webgpu")
    parser.add_argument("--bundle", type=Path, default=ROOT / ".gpu-bundle")
    parser.add_argument("--out", type=Path, default=ROOT / ".gpu-check")
    parser.add_argument("--again", action="store_true", help="run stages that have passed, too")
    options = parser.parse_args()
    stages, out = options.stages or STAGES, options.out.resolve()
    for unknown in set(stages) - set(STAGES):
        parser.error(f"there is no stage {unknown!r}")
    out.mkdir(parents=True, exist_ok=True)
    unpack(options.bundle, out / "site")
    saved = out / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    results = {stage: x for stage, x in results.items() if x["device"] == options.device}
    for stage in stages:
        if options.again or results.get(stage, {}).get("status") != "passed":
            results[stage] = run(stage, options.device, out, options.bundle)
            saved.with_suffix(".new").write_text(json.dumps(results, indent=1))
            saved.with_suffix(".new").replace(saved)
            (out / "report.md").write_text(report(results, options.device))
        print(f"{stage}: {results[stage]['status']} in {results[stage]['seconds']} s", flush=True)
        if results[stage]["status"] != "passed":
            print(*results[stage]["tail"], sep="\n", flush=True)
    print(f"The report is {out / 'report.md'}")
    sys.exit(any(results[stage]["status"] != "passed" for stage in stages))


if __name__ == "__main__":
    main()
