"""Makes an environment with the newest Python and the newest release of each dependency.

The Python is the newest for which every dependency has a wheel. It comes from conda-forge if
micromamba is installed, and else uv downloads it. Each run upgrades what an earlier one installed.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
UV = sys.executable, "-m", "uv"
PIP = *UV, "--no-python-downloads", "pip"
WHEELS = "--only-binary", ":all:"
OVERRIDES = Path(__file__).with_name("newest_overrides.txt")


def released_pythons() -> list[str]:
    """Newest first, such as 3.14."""
    listing = [*UV, "python", "list", "cpython", "--only-downloads", "--output-format", "json"]
    versions = [x["version"].split(".") for x in json.loads(subprocess.check_output(listing))]
    finals = {(int(major), int(minor)) for major, minor, patch in versions if patch.isdigit()}
    return [f"{major}.{minor}" for major, minor in sorted(finals, reverse=True)]


def newest_resolution() -> tuple[str, str]:
    """A version of Python, and a requirements file for it."""
    sources = ROOT / "pyproject.toml", "--extra", "dev", "--extra", "torch"
    sources += "--overrides", OVERRIDES
    for version in released_pythons():
        command = *PIP, "compile", "-q", *sources, *WHEELS, "--python-version", version
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        if done.returncode == 0:
            return version, done.stdout
        print(f"Python {version} is passed over:\n{done.stderr}", file=sys.stderr)
    sys.exit("the dependencies can't be installed for any Python")


def interpreter(version: str, folder: Path) -> str:
    """As uv's --python takes it."""
    if not shutil.which("micromamba"):
        return version
    prefix = folder / f"python-{version}"
    if not (prefix / "bin" / "python").exists():
        create = "micromamba", "create", "-q", "-y", "--override-channels", "-c", "conda-forge"
        subprocess.run([*create, "-p", prefix, f"python={version}"], check=True)
    return str(prefix / "bin" / "python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the environment is made in its subfolder env")
    folder = parser.parse_args().folder.resolve()
    environment = folder / "env"
    version, requirements = newest_resolution()
    if not (environment / "lib" / f"python{version}").exists():
        python = interpreter(version, folder)
        subprocess.run([*UV, "venv", "--clear", "--python", python, environment], check=True)
    options = "-q", "--python", environment, "--exact", "--no-deps", "--compile-bytecode"
    install = *PIP, "install", *options, "-r", "-", "-e", ROOT
    subprocess.run(install, input=requirements, encoding="utf-8", check=True)
    print(f"Python {version} is in {environment}. Caps or conflicts hold back these:", flush=True)
    subprocess.run([*PIP, "list", "--python", environment, "--outdated"], check=True)


if __name__ == "__main__":
    main()
