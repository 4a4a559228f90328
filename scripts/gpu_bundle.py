"""Packs the wheels that a GPU host with no network may lack, for `make gpu-check` to unpack.

The host is taken to have PyTorch, transformers, cuda-bindings and NVRTC, with all that they need.
It lacks what many other tests import, so the files that have a GPU's tests are listed too.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

# At the versions installed here: what snell imports, what egglog and wgpu do, and what tests do.
PACKAGES = (
    *("egglog", "ml_dtypes", "platformdirs", "psutil", "wgpu"),
    *("cffi", "pycparser", "rendercanvas"),
    *("black", "click", "cloudpickle", "graphviz", "mypy_extensions", "opentelemetry-api"),
    *("pathspec", "pytokens"),
    *("execnet", "gguf", "hypothesis", "iniconfig", "pluggy", "pytest", "pytest-timeout"),
    *("pytest-xdist", "sortedcontainers"),
)
LIMIT = 50 << 20  # bytes
LARGE = 10 << 20  # a library from this size on is stripped of its debugging symbols


def repack(wheel: Path, target: Path) -> None:
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(target, "w", zipfile.ZIP_LZMA) as packed:
        for item in source.infolist():
            path = Path(source.extract(item, wheel.with_suffix("")))
            if path.suffix == ".so" and item.file_size > LARGE:
                subprocess.run(["strip", path], check=True)
            packed.write(path, item.filename)


def pack_entry_points(folder: Path) -> None:
    """By which `torch.compile` finds snell, which isn't installed there."""
    own = metadata.distribution("snell")
    with zipfile.ZipFile(folder / f"snell-{own.version}.zip", "w") as packed:
        for name in ("METADATA", "entry_points.txt"):
            packed.writestr(f"snell-{own.version}.dist-info/{name}", own.read_text(name))


def list_tests(folder: Path) -> None:
    command = [sys.executable, "-m", "pytest", "-q", "--collect-only", "-m", "cuda or webgpu"]
    lines = subprocess.check_output(command, text=True).splitlines()
    files = dict.fromkeys(x.partition("::")[0] for x in lines if "::" in x)
    (folder / "tests.txt").write_text("\n".join(files))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the host's version")
    parser.add_argument("--machine", default="x86_64", help="the host's processor")
    options = parser.parse_args()
    if not shutil.which("strip"):
        sys.exit("the bundle needs `strip`, from binutils for the host's processor")
    tags = ["manylinux2014", *(f"manylinux_2_{n}" for n in range(17, 35))]
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    command += [f"--python-version={options.python}"]
    command += [f"--platform={tag}_{options.machine}" for tag in tags]
    command += [f"{name}=={metadata.version(name)}" for name in PACKAGES]
    options.folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*command, "-d", folder], check=True)
        for old in options.folder.glob("*.zip"):
            old.unlink()
        for wheel in Path(folder).glob("*.whl"):
            repack(wheel, options.folder / f"{wheel.stem}.zip")
    pack_entry_points(options.folder)
    list_tests(options.folder)
    size = sum(x.stat().st_size for x in options.folder.glob("*.zip"))
    print(f"{options.folder}: {len(PACKAGES)} packages in {size / 2**20:.1f} MiB")
    sys.exit("that is over the limit of 50 MiB" if size > LIMIT else 0)


if __name__ == "__main__":
    main()
