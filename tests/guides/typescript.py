"""TEST_NODE_MODULES is a folder with the packages that the guide installs; see .ci/run."""

import os
from pathlib import Path

from support import missing


def prepare(request):
    if not (modules := os.environ.get("TEST_NODE_MODULES")):
        missing("TEST_NODE_MODULES is not set")
    server = request.getfixturevalue("server")
    monkeypatch = request.getfixturevalue("monkeypatch")
    monkeypatch.setenv("SANDCELL_URL", server.url)
    monkeypatch.setenv("SANDCELL_TOKEN", server.token)
    monkeypatch.setenv("PATH", f"{modules}/.bin", prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("npm_config_offline", "true")
    Path("node_modules").symlink_to(modules)
    yield
