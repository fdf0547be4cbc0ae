from dataclasses import dataclass

MOST_INPUT_CHARS = 1_000_000
_RANGES = {
    "memory_mb": (32, 1 << 30),
    "processes": (4, 1 << 20),
    "disk_mb": (1, 1 << 30),
    "output_chars": (100, 600_000),
    "function_calls": (0, 1 << 30),
}


def checked_timeout(seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= 1e6:
        raise ValueError(
            f"timeout must be a number of seconds above 0 and at most 1,000,000, not {seconds!r}"
        )
    return seconds


@dataclass(frozen=True)
class Limits:
    """Memory, processes and disk hold for the sandbox as a whole; the rest for each call."""

    timeout: float = 30
    memory_mb: int = 2048
    processes: int = 128  # threads count too
    disk_mb: int = 1024
    output_chars: int = 10_000
    function_calls: int = 100  # to host functions

    def __post_init__(self) -> None:
        checked_timeout(self.timeout)
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
