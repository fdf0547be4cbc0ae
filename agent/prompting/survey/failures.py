"""Words the line for a file that could not be read."""

FILE_SECONDS = 2  # of processor time, so that a busy machine tells the model the same
TOO_SLOW = "Not examined: that took too long."
TOO_LARGE = "Not examined: it is too large to look into here."


def describe_failure(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return TOO_LARGE
    if isinstance(error, ModuleNotFoundError):
        return f"Not examined: reading it needs {error.name}, which is not installed."
    if isinstance(error, ImportError):
        return f"Not examined: reading it needs a newer {error.name}."
    return f"It may be damaged: {' '.join(str(error).split())[:100] or type(error).__name__}"
