"""Keeps the converted model, and what it has read, in the Hugging Face cache."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from sandbox.extras import require


def converted(repository: str, notify: Callable[[str], object]) -> Path:
    """Returns the folder of the converted model, and makes it at first use."""
    assets = Path(require("huggingface_hub.constants", extra="local").HF_ASSETS_CACHE)
    target = assets / "sandcell" / f"{repository.replace('/', '--')}-onnx-1"
    if not target.exists():
        conversion = require(f"{__package__}.conversion", extra="local")
        notify(f"First use: fetching {repository} and converting it, into {target.parent}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft_of(target, wait=True) as draft:
            if not target.exists():  # another process may have made it while this one waited
                draft.mkdir()
                conversion.convert(repository, draft)
                draft.rename(target)
    return target


@contextlib.contextmanager
def draft_of(target: Path, wait: bool) -> Iterator[Path]:
    """Yields a path at which one process at a time makes a file or a folder, to rename it when it is whole.

    The path is always the same, so the gigabytes that a killed process left there go at the next use.

    Raises:
        OSError: it cannot be made, or another process has it and `wait` is False.
    """
    scratch = target.with_name(f"{target.name}.draft")
    with FileLock(target.with_name(f"{target.name}.lock"), timeout=-1 if wait else 0):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir()
            yield scratch / target.name
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
