"""What a sandbox as a whole is using."""

from .base import Message


class MeasureUsage(Message):
    """Asks what the whole sandbox is using.

    Answered by UsageMeasured at once, even during a call. It counts as no use of the sandbox.
    """


class UsageMeasured(Message):
    cpu_seconds: float  # since the guest started
    memory_bytes: int
