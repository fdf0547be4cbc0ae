"""Checks your own backend, image and policy in your own CI. Run it with pytest."""

import pytest

from sandbox import Policy
from sandbox.verify import CHECKS, Target


@pytest.fixture(scope="module")
def target():
    # The options that your program gives to Sandbox, such as backend="docker", image="my-image".
    return Target(backend="auto", policy=Policy(allow=["ls", "cat", "echo"]))


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_the_promise_holds(target, check):
    outcome = check.run(target)
    if outcome.skipped:
        pytest.skip(outcome.detail)
    assert outcome.passed, f"{outcome.promise} {outcome.detail}"
