"""The `snell` command, run as a user runs it."""

import os
import subprocess
import sys

SNELL = [sys.executable, "-m", "snell"]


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
