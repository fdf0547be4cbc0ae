"""Checks of the boundary, for users to run against their own backend, image and policy.

Each aims only at files, processes and loopback listeners that it makes itself, and is bounded, so it is
harmless where the boundary is missing.
"""

from collections.abc import Iterator
from typing import Any

from . import background, host_files, language, limits, neighbours, network, replies  # noqa: F401 - they fill CHECKS
from .check import CHECKS, Check, Outcome, Target

__all__ = ["CHECKS", "Check", "Outcome", "Target", "run_checks"]


def run_checks(**options: Any) -> Iterator[Outcome]:
    """Runs every check on sandboxes made with these options. Raises SandboxError if none starts."""
    target = Target(**options)
    for check in CHECKS:
        yield check.run(target)
