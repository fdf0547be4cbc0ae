"""The commands that run a project's tests, and that commit its changes."""

from .policy import EVERYTHING, Policy
from .python_tests import PYTHON_RUNNERS

_NODE = ("npm test", "npm run test")
# Not git as a whole: its reading commands keep their rule, which holds withheld files back.
_GIT = "add branch checkout commit init merge mv reset restore revert rm stash switch"


def allowing_tests(policy: Policy, with_node: bool = True) -> Policy:
    """Returns the policy with the test runners added."""
    return _allowing(policy, [*PYTHON_RUNNERS, *(_NODE if with_node else ())])


def allowing_commits(policy: Policy) -> Policy:
    """Returns the policy with git's everyday writing commands added."""
    return _allowing(policy, [f"git {command}" for command in _GIT.split()])


def _allowing(policy: Policy, entries: list[str]) -> Policy:
    if EVERYTHING in (policy.allow or ()):
        return policy
    also = dict.fromkeys([*policy.also, *entries])
    return Policy(policy.allow, list(also), policy.ask, policy.writes)
