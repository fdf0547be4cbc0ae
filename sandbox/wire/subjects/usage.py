"""What a sandbox as a whole is using."""

from .base import Message


class MeasureUsage(Message):
    """Answered by Usage at once, even during a call. It is no use of the sandbox, and wakes nothing."""


class Usage(Message):
    cpu_seconds: float  # since the guest started
    memory_bytes: int
