"""The commands that run a project's tests."""

from .policy import EVERYTHING, Policy

_PYTHON = ("python -m pytest", "python3 -m pytest", "pytest", "python -m unittest", "python3 -m unittest")
_NODE = ("npm test", "npm run test")


def allowing_tests(policy: Policy, with_node: bool = True) -> Policy:
    """Returns the policy with the test runners added."""
    if EVERYTHING in (policy.allow or ()):
        return policy
    also = dict.fromkeys([*policy.also, *_PYTHON, *(_NODE if with_node else ())])
    return Policy(policy.allow, list(also), policy.ask, policy.writes)
