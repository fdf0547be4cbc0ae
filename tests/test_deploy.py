"""The files in deploy/, with the tools that read them."""

import configparser
import json
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest
from support import eventually, need, need_programs

from sandbox.agent.cli.arguments import parse
from sandbox.backends.docker import engine

ROOT = Path(__file__).parent.parent
DEPLOY = ROOT / "deploy"
TOKEN = "app-0123456789abcdef"
# The test's container has no network but its own loopback, so its client runs in it too.
OVERRIDE = "services: {server: {image: '%s', build: !reset null, ports: !reset [], network_mode: none}}"
CLIENT = """
import json, socket, sys, time
from sandbox import Sandbox
for _ in range(600):
    if not socket.socket().connect_ex(("127.0.0.1", 8765)):
        break
    time.sleep(0.1)
with Sandbox(url="http://127.0.0.1:8765", token=sys.argv[1], name="a") as box:
    read = box.shell("cat /etc/sandcell/tokens /var/lib/sandcell/audit.jsonl /var/lib/sandcell/store/size")
    assert read.stderr.count("No such file") == 3, read.observation
    print(json.dumps([box.core.server.backend, box.python(sys.argv[2]).observation]))
"""


@pytest.fixture
def image():
    need("docker")
    with engine.connect(seconds=900).api as api:
        base = {"BASE_IMAGE": engine.DEFAULT_IMAGE}
        options = {"buildargs": base, "network_mode": "host", "rm": True, "forcerm": True, "decode": True}
        events = list(api.build(str(ROOT), dockerfile="deploy/Dockerfile", **options))
        assert not [event for event in events if "error" in event], events[-20:]
        (built,) = [event["aux"]["ID"] for event in events if "aux" in event]
        yield built
        api.remove_image(built, noprune=True)


@pytest.mark.timeout(900)
def test_the_compose_file_serves_from_the_image_and_keeps_sessions(image, tmp_path):
    need_programs("docker-compose")
    (config := tmp_path / "config").mkdir()
    (config / "tokens").write_text(f"app {TOKEN}\n")
    config.chmod(0o755)
    (config / "tokens").chmod(0o644)
    (tmp_path / "override.yaml").write_text(OVERRIDE % image)
    project = f"sandcell-test-{os.urandom(4).hex()}"

    def compose(*words, files=("compose.yaml", tmp_path / "override.yaml")):
        command = ["docker-compose", "-p", project, *(f"--file={DEPLOY / file}" for file in files), *words]
        env = os.environ | {"SANDCELL_CONFIG": str(config)}
        done = subprocess.run(command, capture_output=True, text=True, env=env, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def call(token, code):
        return json.loads(compose("exec", "-T", "server", "python", "-c", CLIENT, token, code))

    shipped = ["compose.yaml", "compose.bubblewrap.yaml"]
    service = json.loads(compose("config", "--format=json", files=shipped))["services"]["server"]
    assert not service.keys() & {"privileged", "cap_add", "devices", "pid", "network_mode", "user"}
    assert [volume["source"] for volume in service["volumes"]] == [str(config), "state"]
    assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
    assert Path(service["build"]["context"], service["build"]["dockerfile"]).samefile(DEPLOY / "Dockerfile")
    try:
        compose("up", "--detach")
        assert call(TOKEN, "import numpy; x = numpy.arange(4); int(x.sum())") == ["restricted", "6"]
        compose("exec", "-T", "server", *service["healthcheck"]["test"][1:])
        (config / "draft").write_text(f"app new-{TOKEN}\n")
        (config / "draft").chmod(0o644)
        (config / "draft").replace(config / "tokens")
        assert eventually(lambda: "1 revoked" in compose("logs"))

        compose("up", "--detach", files=[*shipped, tmp_path / "override.yaml"])  # in a new container
        assert call(f"new-{TOKEN}", "int(x.max())") == ["bubblewrap", "3"]
    finally:
        compose("down", "--volumes", "--timeout=0")


def test_systemd_accepts_the_unit_and_the_server_its_flags(tmp_path):
    need_programs("systemd-analyze")
    text = (DEPLOY / "sandcell.service").read_text()
    (unit := tmp_path / "sandcell.service").write_text(
        text.replace("/opt/sandcell/bin", sysconfig.get_path("scripts"))
    )
    unit.chmod(0o644)
    version = int(subprocess.check_output(["systemd-analyze", "--version"]).split()[1])
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    complaints = [line for line in done.stderr.splitlines() if "sandcell" in line]
    assert done.returncode == 0
    assert not [line for line in complaints if version >= 254 or "'DelegateSubgroup'" not in line]

    (sections := configparser.ConfigParser(interpolation=None)).read_string(text)
    service = sections["Service"]
    assert parse(shlex.split(service["ExecStart"])[1:]).store.startswith(
        f"/var/lib/{service['StateDirectory']}/"
    )
    assert {"memory", "pids"} <= set(service["Delegate"].split()) and service["KillMode"] == "mixed"
