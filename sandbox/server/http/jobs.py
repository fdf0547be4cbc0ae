"""The routes for jobs: commands that run beside the calls. Only starting one waits for the session's turn."""

from collections.abc import Callable

from fastapi import APIRouter
from starlette.responses import Response

from ... import job
from ...box import Sandbox
from ..refusals import RequestRefused, TooSlow
from ..workers import in_thread
from .client import SESSION, Client, HttpClient, Key, Name
from .errors import InputClosed, NoSuchJob
from .models import NO_CONTENT, JobInput, JobList, JobOutput, JobStart, JobState, Reply

router = APIRouter(prefix=f"{SESSION}/jobs", tags=["jobs"])


@router.post("", status_code=201, response_model=JobState)
async def start_job(client: Client, name: Name, body: JobStart, key: Key = None) -> Response:
    """Starts a command, as far as the server's policy allows. It makes the session if need be."""
    return await client.change(
        await client.open(name), key, body, lambda box: Reply.of(_describe(box.start(body.command)), 201)
    )


@router.get("", response_model=JobList)
async def list_jobs(client: Client, name: Name) -> Response:
    """Lists the jobs that are running and those that have ended lately, oldest first."""
    async with client.session(name).use() as box:
        jobs = await in_thread(lambda: [_describe(each) for each in box.jobs()])
    return Reply.of(JobList(jobs=jobs)).response()


@router.get("/{id}", response_model=JobState)
async def get_job(client: Client, name: Name, id: str) -> Response:
    """Says whether a job runs, or how it has ended."""
    return await _with_job(client, name, id, lambda found: Reply.of(_describe(found)))


@router.post("/{id}/read", response_model=JobOutput)
async def read_job(client: Client, name: Name, id: str) -> Response:
    """Takes what a job has printed since the last read. If the reply says it has ended, no more will come."""

    def read(found: job.Job) -> Reply:
        before = _describe(found)
        return Reply.of(JobOutput(**before.model_dump(), output=found.read()))

    return await _with_job(client, name, id, read)


@router.post("/{id}/input", status_code=204)
async def write_to_job(client: Client, name: Name, id: str, body: JobInput) -> Response:
    """Adds to a job's standard input."""

    def write(found: job.Job) -> Reply:
        try:
            found.write(body.text)
        except BrokenPipeError:
            raise InputClosed(f"Job {found.number} has ended, or its input is closed.") from None
        except TimeoutError as error:
            raise TooSlow(f"{error} It may have a part of the text.") from None
        except UnicodeEncodeError:
            raise RequestRefused("The text holds half of a surrogate pair.") from None
        if body.close:
            found.close_input()
        return NO_CONTENT

    return await _with_job(client, name, id, write)


@router.delete("/{id}", response_model=JobState)
async def kill_job(client: Client, name: Name, id: str) -> Response:
    """Ends a job and every process that it has started. Its output can still be read."""

    def kill(found: job.Job) -> Reply:
        found.kill()
        return Reply.of(_describe(found))

    return await _with_job(client, name, id, kill)


async def _with_job(client: HttpClient, name: str, id: str, act: Callable[[job.Job], Reply]) -> Response:
    def find_and_act(box: Sandbox) -> Reply:
        for each in box.jobs():
            if each.id == id:
                return act(each)
        raise NoSuchJob("There is no such job. One lasts until the session sleeps or its sandbox ends.")

    async with client.session(name).use() as box:
        return (await in_thread(find_and_act, box)).response()


def _describe(found: job.Job) -> JobState:
    exit_code = found.poll()
    ending = None if exit_code is None else found.ending
    return JobState(
        id=found.id, number=found.number, command=found.command, exit_code=exit_code, ending=ending
    )
