import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import missing, need
from wheels import make_wheel

# Its own network, so that Ray can reach nothing; its own processes, so that none can outlive the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


@pytest.mark.timeout(300)
def test_a_batch_on_ray_survives_the_loss_of_a_node_and_runs_nothing_twice():
    backend = need("restricted")
    if not importlib.util.find_spec("ray") or subprocess.run([*ISOLATED, "true"]).returncode:
        missing("needs Ray, and user namespaces")
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "TMPDIR": folder}
        quiet["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system: look for no outside address
        make_wheel(Path(folder), "demo", "1.0")
        quiet |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": folder, "XDG_CACHE_HOME": folder}
        command = [*ISOLATED, sys.executable, Path(__file__).with_name("cluster_scenario.py"), backend]
        run = subprocess.run(
            command, env={**os.environ, **quiet}, capture_output=True, text=True, timeout=280
        )
    assert run.returncode == 0, run.stderr[-3000:]
    report = json.loads(next(line for line in run.stdout.splitlines() if line.startswith('{"checks')))
    assert list(report["checks"].values()) == [True] * 12
    assert sorted(report["started"]) == list(range(16))
    lost = [
        number for number, outcome in enumerate(report["outcomes"]) if outcome == ["crashed", "lost", None]
    ]
    assert lost and set(lost) < {0, 1, 2, 3}
    assert all(report["outcomes"][n] == ["ok", "kept", str(n * 2)] for n in range(16) if n not in lost)
