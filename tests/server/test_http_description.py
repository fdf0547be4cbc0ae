"""schemathesis makes requests from /openapi.json, sound and unsound, and checks each reply against it."""

import os
import subprocess
import sys
from pathlib import Path

from plain_http import Http

SETTINGS = """
[generation]
allow-extra-parameters = false  # OpenAPI forbids no undeclared query parameter, and the server ignores them

[checks.positive_data_acceptance]
expected-statuses = ["2xx", "400", "404", "409", "422"]  # a schema cannot say which paths and keys are sound
"""


def test_the_server_keeps_to_its_description(server):
    Path("schemathesis.toml").write_text(SETTINGS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {server.token}", "--no-color"]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "3", "--generation-deterministic"]
    with Http(server) as http:
        http.put("alice/files/0", content=b"1")  # the description's example of a name
        http.post("alice/jobs", json={"command": "cat"})
        try:
            done = subprocess.run(
                command, capture_output=True, text=True, env=os.environ | {"no_proxy": "127.0.0.1"}
            )
        finally:
            http.delete_all()
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in server.log()
