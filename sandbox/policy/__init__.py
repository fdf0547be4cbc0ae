"""The terminal's allow-list: shell text in, a verdict and a script of checked words out."""

from .policy import Policy, PolicyError
from .verdict import Verdict

__all__ = ["Policy", "PolicyError", "Verdict"]
