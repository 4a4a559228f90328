"""The `snell` command and the examples, run as a user runs them."""

import os
import subprocess
import sys
from pathlib import Path

SNELL = [sys.executable, "-m", "snell"]
EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*words, given=b"", **environment):
    command, environment = [*SNELL, *map(str, words)], os.environ | environment
    done = subprocess.run(command, input=given, capture_output=True, env=environment, check=False)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def refusal(*words, **environment):
    done = run(*words, **environment)
    assert (done.returncode, done.stdout) == (1, "")
    (message,) = done.stderr.splitlines()
    return message


def example(name, *arguments, status=0, flags=()):
    command = [sys.executable, *flags, EXAMPLES / f"{name}.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done
