import os
import subprocess
import sys

import machines
import pytest
from open_sandbox import OpenSandbox
from support import CASES, need

from sandbox.backends import NAMES, launch
from sandbox.backends.docker import container
from sandbox.verify import CHECKS, Target

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)


class OpenTarget(Target):
    sandbox_class = OpenSandbox


@pytest.fixture(scope="module", params=NAMES)
def target(request):
    return Target(need(request.param))


@each_check
def test_the_promise_holds(target, check):
    outcome = check.run(target)
    assert outcome.passed, outcome.detail
    assert outcome.skipped == (check.name == "language_guards" and target.backend != "restricted")


@each_check
def test_the_check_fails_on_an_open_sandbox(check):
    need("restricted")
    outcome = check.run(OpenTarget("restricted"))
    assert not outcome.passed and "did not run" not in outcome.detail, outcome.detail


@each_check
def test_the_promise_holds_with_the_oldest_landlock_that_is_accepted(check, monkeypatch):
    machines.cap_landlock(monkeypatch, 2)
    outcome = check.run(Target(need("restricted")))
    assert outcome.passed and not outcome.skipped, outcome.detail


@each_check
def test_the_promise_holds_with_the_oldest_landlock_and_no_user_namespaces(check, monkeypatch):
    need("restricted")
    machines.cap_landlock(monkeypatch, 2)
    machines.forbid_namespaces(monkeypatch)
    outcome = check.run(Target("restricted"))
    assert outcome.passed, outcome.detail
    needs_a_network = check.name in ("only_listed_hosts", "secrets_stay_out")
    assert outcome.skipped == ("mount" in check.name or "shared_folders" in check.name or needs_a_network)
    assert not needs_a_network or "needs user namespaces for a network" in outcome.detail


@each_check
def test_the_promise_holds_with_an_old_bubblewrap_and_the_first_landlock(check, monkeypatch, tmp_path):
    need("bubblewrap")
    machines.cap_landlock(monkeypatch, 1)
    machines.use_old_bubblewrap(monkeypatch, tmp_path)
    outcome = check.run(Target("bubblewrap"))
    assert outcome.passed and outcome.skipped == (check.name == "language_guards"), outcome.detail


def test_the_network_check_fails_in_a_container_that_has_a_network(monkeypatch):
    import docker

    def on_a_network(*arguments):
        request = plain(*arguments)
        request["HostConfig"]["NetworkMode"], request["NetworkDisabled"] = network, False
        return request

    need("docker")
    plain, network = container.request, f"sandcell-test-{os.getpid()}"
    with docker.from_env().api as api:
        api.create_network(network, internal=True)  # it leads to no other host
        try:
            monkeypatch.setattr(container, "request", on_a_network)
            outcome = next(c for c in CHECKS if c.name == "network").run(Target("docker"))
        finally:
            api.remove_network(network)
    assert not outcome.passed and "the interface eth0" in outcome.detail and "route" in outcome.detail


def test_forging_frames_writes_nothing_to_the_program_that_runs_the_check(tmp_path):
    need("restricted")
    (mine := tmp_path / "mine").write_text("whole")
    program = (
        "from open_sandbox import OpenSandbox\nfrom sandbox.verify import CHECKS, Target\n"
        f"held = open({str(mine)!r})\nTarget.sandbox_class = OpenSandbox\n"
        "assert not next(c for c in CHECKS if c.name == 'forged_frames').run(Target('restricted')).passed"
    )
    subprocess.run([sys.executable, "-c", program], cwd=CASES.parent, capture_output=True, check=True)
    assert mine.read_text() == "whole"


def test_a_check_fails_when_its_layer_is_taken_away(monkeypatch):
    def without_landlock(name, spec):
        jail, config = launch(name, spec)
        config.readable = None
        return jail, config

    need("restricted")
    machines.forbid_namespaces(monkeypatch)
    target = Target("restricted", launcher=without_landlock)
    assert not next(c for c in CHECKS if c.name == "unshared_files").run(target).passed
