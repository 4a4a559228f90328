"""Shows that a refactor changed nothing: compares what two commits' compilers make.

It takes a snapshot of each, on every device: record keys, plans, layouts, waves, schedules, the
cost model's counts and generated source. It prints each snapshot's hash, and the first differences.
Decisions that the base took are replayed on the other side, as a user's tuning records would be.
"""

import argparse
import difflib
import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
SNAPSHOTS = ROOT / ".venv" / "gate"  # of commits, which never change
DEVICES = "avx2", "avx512-vnni", "neon", "sm_80", "sm_90a", "webgpu"
SHOWN = 3  # differences on each device
SHOWN_LINES = 40  # of each


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, check=True).stdout


def take_snapshot(commit, device, decisions=None):
    """Of the working tree, if `commit` is None."""
    with tempfile.TemporaryDirectory() as name:
        folder, tree = Path(name), ROOT
        if commit:
            tree = folder / "tree"
            archive = io.BytesIO(git("archive", commit, "src", "scripts"))
            with tarfile.open(fileobj=archive) as files:
                files.extractall(tree, filter="data")
        command = [sys.executable, tree / "scripts/gate/snapshot.py", device, folder / "out.json"]
        if decisions is not None:
            command.append(folder / "decisions.json")
            command[-1].write_text(json.dumps(decisions))
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree / "src")}, check=True)
        return json.loads((folder / "out.json").read_text())


def base_snapshot(commit, device):
    path = SNAPSHOTS / f"{git('rev-parse', commit).decode().strip()}-{device}.json"
    if not path.exists():
        SNAPSHOTS.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(take_snapshot(commit, device)))
    return json.loads(path.read_text())


def renamed(value, renames):
    """JSON, with each pattern replaced in every string."""
    if isinstance(value, dict):
        return {renamed(key, renames): renamed(x, renames) for key, x in value.items()}
    if isinstance(value, list):
        return [renamed(x, renames) for x in value]
    for pattern, replacement in renames:
        value = re.sub(pattern, replacement, value, flags=re.MULTILINE)
    return value


def digest(texts):
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:12]


def compare(options, device):
    """Whether the two sides agree on a device, and a report."""
    base = renamed(base_snapshot(options.base, device), options.rename)
    other = renamed(take_snapshot(options.other, device, base["decisions"]), options.rename)
    old, new = base["texts"], other["texts"]
    # No record could hold choices that were illegal, so a wider space may make them legal.
    titles = [title for title in old | new if old.get(title) != "illegal"]
    changed = [title for title in titles if old.get(title) != new.get(title)]
    verdict = (
        f"{len(changed)} of {len(titles)} differ" if changed else f"all {len(titles)} the same"
    )
    hashes = (digest([texts.get(title) for title in titles]) for texts in (old, new))
    report = [f"{device:12} {' '.join(hashes)}  {verdict}"]
    for title in changed[:SHOWN]:
        sides = (texts.get(title, "").splitlines() for texts in (old, new))
        difference = difflib.unified_diff(*sides, title, title, n=1, lineterm="")
        report += list(difference)[:SHOWN_LINES]
    return not changed, "\n".join(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("base", nargs="?", default="HEAD", help="a commit; by default the last")
    parser.add_argument("other", nargs="?", help="a commit; by default the working tree")
    parser.add_argument("--devices", nargs="+", choices=DEVICES, default=DEVICES)
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("PATTERN", "NEW"),
        help="a name that was changed on purpose, as a regular expression, and what it is now",
    )
    options, agree = parser.parse_args(), True
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for same, report in pool.map(partial(compare, options), options.devices):
            print(report, flush=True)
            agree &= same
    sys.exit(not agree)


if __name__ == "__main__":
    main()
