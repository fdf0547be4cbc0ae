"""Jobs: commands that go on after their call. RunShell starts one, and CallEnded has the news of each."""

from collections.abc import Sequence
from typing import Literal

from .base import Message
from .calls import CallRequest, Clip, JobStatus
from .streams import StreamTarget

JobAction = Literal["list", "watch", "poll", "read", "write", "close_input", "kill"]
MAX_RUNNING_JOBS = 16
MAX_LISTED_JOBS = 48  # the oldest that has ended is then forgotten
MAX_JOB_LABEL = 1000
KILLED = 137  # the exit status of a job that did not end by itself, as a shell gives it


class JobRequest(Message):
    """Looks at or acts on a job at once, even during a call. Answered by JobReply.

    "list" and "watch" need no key. The host sends "watch" by itself, so that is no use of the sandbox.
    """

    action: JobAction
    key: str = ""


class JobReply(Message):
    jobs: Sequence[JobStatus]  # none, if the key is not known
    output: Sequence[Clip] = ()
    written: int = 0  # bytes of the payload that the job's input had room for
    file_changes: int = 0  # a count that rises whenever a file changes


class UseJob(CallRequest):
    """A call of the terminal's that is about a job, by its number. Answered by CallEnded."""

    action: Literal["list", "read", "wait", "kill"]
    number: int = 0


class JobCheck(StreamTarget):
    """A job asks about one program's final words. The host sends back one frame: Allowed or Refused."""

    key: str
    words: Sequence[str]
