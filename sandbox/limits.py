from dataclasses import dataclass

MAX_INPUT_CHARS = 1_000_000
MAX_COMMAND_CHARS = 1_100_000  # a mebibyte of words, with their quotes
_MAX_STDIN = 50 << 20  # it travels in one frame
_RANGES = {
    "memory_mb": (32, 1 << 30),
    "processes": (4, 1 << 20),
    "disk_mb": (1, 1 << 30),
    "output_chars": (100, 600_000),
    "function_calls": (0, 1 << 30),
    "connections": (1, 200),
    "network_mb": (1, 1 << 30),
}


def checked_timeout(seconds: float, name: str = "timeout") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= 1e6:
        raise ValueError(f"{name} must be a number of seconds above 0 and at most 1,000,000, not {seconds!r}")
    return seconds


def input_bytes(stdin: str | bytes | None) -> bytes:
    """Returns a call's standard input as bytes. Raises TypeError or ValueError."""
    if not isinstance(stdin, str | bytes | None):
        raise TypeError(f"stdin must be text or bytes, not {type(stdin).__name__}.")
    data = stdin.encode(errors="surrogateescape") if isinstance(stdin, str) else stdin or b""
    if len(data) > _MAX_STDIN:
        raise ValueError(f"stdin holds at most {_MAX_STDIN >> 20} MB. Use write_file, and read that file.")
    return data


@dataclass(frozen=True)
class Limits:
    """What a sandbox may use.

    Memory, processes and disk hold for the sandbox as a whole; most of the rest for each call.

    `background_seconds` is the processor time that threads and processes may use while the sandbox is left
    alone. Then they are paused until it is next used. Jobs are not paused. They end once the sandbox has been
    left alone for `job_seconds`, and until then they keep its session from sleeping.
    """

    timeout: float = 30
    memory_mb: int = 2048
    processes: int = 128  # threads count too
    disk_mb: int = 1024
    output_chars: int = 10_000
    function_calls: int = 100  # to host functions
    background_seconds: float = 300
    connections: int = 128  # to listed hosts, open at once
    network_mb: int = 4096  # both ways together, from the end of one call to the end of the next
    job_seconds: float = 3600

    def __post_init__(self) -> None:
        checked_timeout(self.timeout)
        checked_timeout(self.background_seconds, "background_seconds")
        checked_timeout(self.job_seconds, "job_seconds")
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            if type(value) is not int or not least <= value <= most:
                raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
