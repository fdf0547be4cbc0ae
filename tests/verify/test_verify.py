import subprocess
import sys

import pytest
from open_sandbox import OpenSandbox
from support import CASES, need

from sandbox.backends import NAMES, launch
from sandbox.host import channel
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
    # The guest is sent with its view of the kernel's version capped, so it asks for no newer right or scope.
    modules = dict(channel._guest_modules())
    modules["landlock"] = modules["landlock"][0] + "\ndef version(): return 2\n", b""
    modules["boot"] = modules["boot"][0].replace("cache_tag == sys.implementation.cache_tag", "False"), b""
    monkeypatch.setattr(channel, "_guest_modules", lambda: modules)
    outcome = check.run(Target(need("restricted")))
    assert outcome.passed, outcome.detail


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


def test_a_check_fails_when_its_layer_is_taken_away():
    def without_landlock(name, spec):
        jail, config = launch(name, spec)
        return jail, {**config, "readable": None}

    target = Target(need("restricted"), launcher=without_landlock)
    assert not next(c for c in CHECKS if c.name == "unshared_files").run(target).passed
