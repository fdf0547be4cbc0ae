"""`--net`, `--secret` and `/net`, against a listener on the loopback."""

import subprocess
import sys
from pathlib import Path

import pytest
from listeners import WebServer, without_proxies
from scripted import call

from sandbox.agent import PythonTool

VALUE = "the-real-value"


@pytest.fixture
def web():
    with without_proxies() as patch, WebServer() as server:
        patch.setenv("API_TOKEN", VALUE)
        server.host = f"localhost:{server.port}"
        server.fetch = f"import os, urllib.request; urllib.request.urlopen('http://{server.host}/?key=' + os.environ.get('API_TOKEN', '')).read()"
        yield server


def test_net_opens_a_chat_that_had_no_network_and_the_model_is_told(sandcell, model, web):
    model.script += [
        call("python", code="kept = 7"),
        "Kept.",
        call("python", code=f"{web.fetch} and kept"),
        "Done.",
    ]
    run = sandcell("chat", stdin=f"/net\nfirst\n/net localhost\n/net {web.host}\nsecond".encode())
    assert "There is no network." in run.out and "needs its port" in run.err
    first, last = model.requests[0]["messages"], model.requests[-1]["messages"]
    assert "There is no network." in first[0]["content"] and web.host in last[0]["content"]
    assert last[-1]["content"].strip() == "7" and "no network" not in str(model.requests[-1])


def test_no_value_is_kept_or_exported_and_the_export_runs(sandcell, model, web, tmp_path):
    lines = f"/python pending = (n for n in [7])\n/net localhost:1\n/python {web.fetch}, next(pending)\n/export steps.py"
    run = sandcell(
        "chat", "--net", web.host, "--secret", "API_TOKEN@localhost", "--audit", "log", stdin=lines.encode()
    )
    assert run.status == 0 and "placeholder" in run.out and ", 7)" in run.out, run.out + run.err
    assert VALUE not in run.out + run.err
    assert not any(VALUE.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    subprocess.run([sys.executable, Path("steps.py")], check=True, capture_output=True)
    assert [request[0] for request in web.requests] == [f"/?key={VALUE}"] * 2


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        (f"API_TOKEN={VALUE}@a.test", "takes NAME@HOST"),
        ("UNSET@a.test", "is not set"),
        ("API_TOKEN@a.test", "may not reach"),
    ],
)
def test_a_mistaken_secret_is_a_clear_error(sandcell, web, flag, words):
    run = sandcell("python", "1", "--secret", flag)
    assert run.status == 125 and words in run.err and VALUE not in run.err


def test_a_tool_says_what_its_sandbox_may_reach():
    assert "There is no network." in PythonTool().description
    description = PythonTool(network=["api.test"]).description
    assert "api.test" in description and "no network" not in description
