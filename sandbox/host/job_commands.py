"""The terminal's own commands about jobs, by which a model needs no further tool, and the news of a job."""

import re
from typing import Literal, NamedTuple

from ..limits import Limits
from ..wire import messages as wire

_START = re.compile(r"\s*job +start\s+(\S.*?)(?:(?<![&\\])&\s*)?", re.DOTALL)
_LIST = re.compile(r"\s*(?:jobs(?: +-l)?|job +list)\s*")
_USE = re.compile(r"\s*(?:job +(read|wait|kill) +%?|(wait|kill) +%)([0-9]{1,9})(?: +([0-9]{1,6}))?\s*")
_ENDINGS: dict[wire.JobEnding, str] = {
    "exited": "ended with exit status {code}",
    "killed": "was killed",
    "refused": "was stopped at a program that was refused: {detail}",
    "rewind": "was ended by a rewind",
    "reset": "was ended by a reset",
    "restore": "was ended when the session went to another state",
    "memory": "was ended at the memory limit of {memory_mb} MB",
    "processes": "was ended at the limit of {processes} processes and threads",
    "disk": "was ended at the disk limit of {disk_mb} MB",
    "path": "was ended, as it made a path that is too long",
    "unused": "was ended, as the sandbox was not used for {job_seconds:g} s",
    "gone": "ended with its sandbox, which was closed, slept or was started anew",
}


class JobUse(NamedTuple):
    """A command that lists the jobs, or acts on one."""

    action: Literal["list", "read", "wait", "kill"]
    number: int = 0
    seconds: int | None = None  # to wait

    def __str__(self) -> str:
        return "jobs" if self.action == "list" else f"job {self.action} {self.number}"


def command_to_start(text: str) -> str | None:
    """Returns the command of `job start COMMAND`."""
    found = _START.fullmatch(text)
    return found[1] if found else None


def job_use(text: str) -> JobUse | None:
    if _LIST.fullmatch(text):
        return JobUse("list")
    if not (found := _USE.fullmatch(text)):
        return None
    action = found[1] or found[2]
    if action == "wait":
        return JobUse("wait", int(found[3]), int(found[4]) if found[4] else None)
    return None if found[4] else JobUse("read" if action == "read" else "kill", int(found[3]))


def exit_status(job: wire.JobStatus) -> int | None:
    """Returns None while a job runs. Only one that ended by itself can have 0."""
    if job.ending is None:
        return None
    is_own = job.ending == "exited" and job.exit_code is not None and 0 <= job.exit_code < 256
    return job.exit_code if is_own else wire.KILLED


def short(command: str) -> str:
    words = " ".join(command[:200].split())
    return f"`{words[:60]}{'...' if len(words) > 60 else ''}`"


def describe(job: wire.JobStatus, limits: Limits) -> str:
    """Says in a sentence how a job is."""
    number = job.number % 10**9
    name = f"Job {number} ({short(job.command)})"
    if job.ending is None:
        return f"{name} is running. Use `job read {number}`, `job wait {number}` or `job kill {number}`."
    facts = {**vars(limits), "code": exit_status(job), "detail": " ".join(job.detail[:400].split())}
    return f"{name} {_ENDINGS[job.ending].format_map(facts).removesuffix('.')}."
