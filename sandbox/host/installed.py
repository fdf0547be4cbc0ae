"""Finds out which of a policy's programs a sandbox lacks."""


def missing_programs(names: list[str]) -> list[str]:
    """Runs in the sandbox. A program that cannot work there is as good as missing."""
    import os

    folders = os.environ.get("PATH", "").split(":")
    needs = dict.fromkeys(("ps", "pgrep", "top"), "/proc/self/stat")
    needs |= {"uptime": "/proc/uptime", "free": "/proc/meminfo"}

    def works(name: str) -> bool:
        if name in needs:
            try:
                os.close(os.open(needs[name], os.O_RDONLY))
            except OSError:
                return False
        # One with a path may yet be written, and bash has a `time` of its own.
        return "/" in name or name == "time" or any(os.access(f"{at}/{name}", os.X_OK) for at in folders)

    return [name for name in names if not works(name)]
