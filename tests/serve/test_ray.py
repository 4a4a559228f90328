import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# Ray looks for cloud metadata when it starts, so it only ever runs where there is no route out. The
# namespace of processes ends all of Ray's with the test.
ISOLATED = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's namespaces")
def test_on_two_nodes_a_killed_replica_fails_only_its_own_requests(tiny, tmp_path):
    script = Path(__file__).with_name("on_two_nodes.py")
    command = [*ISOLATED.split(), sys.executable, "-m", f"serve.{script.stem}", tiny, tmp_path]
    with tempfile.TemporaryDirectory() as scratch:  # a socket's path has to be short
        done = subprocess.run(
            [*command, scratch], cwd=script.parents[1], capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    print(done.stdout)
