"""Windows' own Python, under Wine. It is set up once, in .venv/windows.

zig.exe starts there, but Wine lacks the call with which it locks its cache. So the tests' process
compiles what Windows' snell asks for, with the same version of zig: see startup/sitecustomize.py.
"""

import os
import shutil
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from xmlrpc.server import SimpleXMLRPCServer

import pytest
from filelock import FileLock
from support import commands

from snell.backends.cpu import toolchain
from snell.backends.cpu.targets import INSTRUCTION_SETS, Target

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FOLDER = (ROOT / ".venv" / "windows").resolve()
VERSION = "3.14"  # the last whose pipes and files have the ANSI code page by default
PYTHON = FOLDER / f"python-{VERSION}"
WINE = {
    "WINEPREFIX": str(FOLDER / "wine"),
    "WINEDEBUG": "-all",
    # Wine's C library lacks functions that NumPy calls, and its WMI one that `platform` calls.
    "WINEDLLOVERRIDES": "ucrtbase=n,b;wbemprox,winedbg.exe,mscoree,mshtml=d",
    "LC_ALL": "C.UTF-8",
    "PYTHONDONTWRITEBYTECODE": "",
}


def install():
    """Only what is missing is downloaded."""
    assert shutil.which("wine") and shutil.which("micromamba"), "these need Wine and micromamba"
    if not (PYTHON / "python.exe").exists():
        create = "micromamba", "create", "-q", "-y", "--override-channels", "-c", "conda-forge"
        command = *create, "--platform", "win-64", "-p", PYTHON, f"python={VERSION}"
        subprocess.run(command, check=True)
    pip = sys.executable, "-m", "uv", "--no-python-downloads", "pip", "install", "-q"
    target = "--python", sys.executable, "--target", PYTHON / "Lib" / "site-packages"
    wheels = "--python-version", VERSION, "--python-platform", "windows", "--only-binary", ":all:"
    wanted = "-r", ROOT / "pyproject.toml", "--extra", "serve", f"ziglang=={toolchain.version()}"
    subprocess.run([*pip, *target, *wheels, *wanted], check=True)
    if not (library := PYTHON / "bcryptprimitives.dll").exists():
        build = toolchain.zig(), "cc", "-target", "x86_64-windows-gnu", "-shared", "-nostdlib"
        source = HERE / "bcryptprimitives.c"
        subprocess.run([*build, source, "-ladvapi32", "-o", library], check=True)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=os.environ | WINE, check=True)


def compile_library(source, isa_name, architecture, system, flags):
    (isa,) = (x for x in INSTRUCTION_SETS if x.name == isa_name)
    return toolchain.compile_library(source, Target(isa, architecture, system), flags)


@pytest.fixture(scope="session")
def compiler():
    """The URL at which kernels are compiled."""
    with SimpleXMLRPCServer(("127.0.0.1", 0), logRequests=False, use_builtin_types=True) as server:
        server.register_function(compile_library)
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.shutdown()


@pytest.fixture(scope="session")
def windows_python():
    """The command that starts it."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / "install.lock"):
        install()
    # Python can't start there with a file of Linux's as a standard stream, such as a server's log.
    python = ["bash", "-c", 'exec wine "$0" "$@" 2> >(cat >&2)', str(PYTHON / "python.exe")]
    # Wine's services and desktop keep the pipes of whichever process first needed them.
    code = "import ctypes, sys; ctypes.windll.user32.GetDesktopWindow(); print('ready')"
    idle = [*python, "-uc", f"{code}; sys.stdin.read()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(idle, **pipes, env=os.environ | WINE) as first:
        assert first.stdout.readline().strip() == b"ready"
        yield python


@pytest.fixture(autouse=True)
def _on_windows(windows_python, compiler, tmp_path_factory, monkeypatch):
    """`support.commands` and `support.server` start Windows' snell."""
    monkeypatch.setattr(commands, "SNELL", [*windows_python, "-m", "snell"])
    paths = HERE / "startup", ROOT / "src"
    variables = WINE | {
        "PYTHONPATH": ";".join(f"Z:{path}" for path in paths),
        "SNELL_CACHE_DIR": f"Z:{tmp_path_factory.getbasetemp()}/Windows' кэш",
        "TEST_COMPILER_URL": compiler,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def script(windows_python, tmp_path):
    """Runs code there, in the test's own folder. It fails if the code does."""

    def run(code):
        (tmp_path / "script.py").write_text(textwrap.dedent(code), encoding="utf-8")
        command = [*windows_python, "-W", "error", "script.py"]
        done = subprocess.run(command, cwd=tmp_path, input=b"", capture_output=True)
        said = done.stderr.decode(errors="replace")
        assert done.returncode == 0 and "Traceback" not in said, said

    return run
