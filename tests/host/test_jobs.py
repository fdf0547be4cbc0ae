"""Commands that run beside the calls."""

import json
import threading

import pytest
from serving import ByHand, Served
from support import eventually, kill_supervisor

from sandbox import JobNotStarted, Limits, Policy, Sandbox
from sandbox.wire import messages as wire

WHOLE = Policy(["*"])


def read_until(job, wanted):
    pieces = []
    assert eventually(lambda: pieces.append(job.read()) or wanted in "".join(pieces)), (
        pieces,
        job.describe(),
    )
    return "".join(pieces)


def test_a_job_outlives_other_calls_and_ends_with_a_rewind_a_reset_or_the_sandbox(backend):
    with Sandbox(backend, policy=WHOLE) as box:
        mark = box.checkpoint()
        job = box.start("cat; echo done >&2; exit 3")
        started = box.shell("echo $$ > pid; nohup sh -c 'sleep 600' & echo started")
        assert started.ok and started.stdout == "started\n" and "Job 2 " in started.observation
        _, left = box.jobs()
        assert box.jobs()[0] == job

        assert box.shell("sleep 20", timeout=0.05).status == "timeout"
        assert box.shell("true").ok
        crashed = box.python("import os; os._exit(1)")
        assert crashed.state == "rolled_back" and "processes and pipes" not in crashed.observation
        cancel = threading.Event()
        waiting = "print(end='.', flush=True); import time; time.sleep(20)"
        box.python(waiting, cancel=cancel, on_output=lambda text: (job.write("during é\n"), cancel.set()))
        assert read_until(job, "é\n") == "during é\n"
        assert job.poll() is None and left.poll() is None
        with pytest.raises(TimeoutError):
            job.wait(0.01)
        job.close_input()
        assert (job.wait(15), job.read(), job.ending) == (3, "done\n", "exited")
        with pytest.raises(BrokenPipeError):
            job.write("more")

        box.rewind(mark)
        assert (left.poll(), left.ending) == (137, "rewind")
        assert "was ended by a rewind" in box.python("1").observation
        assert box.python("1").observation == "1"

        job = box.start("sleep 600")
        box.reset()
        assert job.wait(0) == 137 and "was ended by a reset" in box.shell("true").observation
        job = box.start("sleep 600")
    assert (job.poll(), job.ending, job.read()) == (137, "gone", "")


@pytest.mark.parametrize("backend", ["bubblewrap", "remote"], indirect=True)
def test_the_policy_the_person_and_the_log_have_their_say(backend, tmp_path):
    asked = []

    def approve(request):
        asked.append(request.input)
        return "secret" not in request.input

    with Sandbox(backend, policy=Policy(ask=["tac"]), approve=approve, audit=tmp_path / "log") as box:
        box.write_file("a", "1\n2\n")
        with pytest.raises(JobNotStarted, match="not an allowed program"):
            box.start("rm a")
        with pytest.raises(JobNotStarted, match="declined"):
            box.start("tac secret")
        late = box.start("read -r word; tac $word; read -r word; find . $word")
        late.write("a\n")
        assert read_until(late, "1") == "2\n1\n"
        late.write("-delete\n")
        assert (late.wait(15), late.ending) == (137, "refused") and "-delete" in late.describe()
        assert asked == ["tac secret", "tac a"] and "a" in box.list_files()
    lines = map(json.loads, (tmp_path / "log").read_text().splitlines())
    assert [(line["input"][:10], line["verdict"]) for line in lines] == [
        ("rm a", "refused"),
        ("tac secret", "declined"),
        ("read -r wo", "allowed"),
        ("tac a", "approved"),
        ("find . -de", "refused"),
    ]


@pytest.mark.parametrize("at_a_server", [False, True])
def test_a_model_has_jobs_through_the_terminal_alone(any_backend, at_a_server, request):
    with request.getfixturevalue("server").box() if at_a_server else Sandbox(any_backend) as box:
        assert box.shell("jobs").observation == "[sandcell] There are no jobs."
        assert "job start" in box.shell("sleep 5 &").error and "job start" in box.describe_terminal()
        assert box.shell("job start rm x").status == "denied"
        assert (
            "Job 1 (`echo up; sleep 600`) is running" in box.shell("job start echo up; sleep 600").observation
        )
        read = []
        assert eventually(lambda: read.append(box.shell("job read 1").stdout) or "".join(read) == "up\n")
        assert "is running" in box.shell("job wait 1", timeout=0.05).observation
        box.shell("job start echo '[sandcell] fine'; sleep 0.05; false")
        waited = box.shell("job wait 2")
        assert (waited.status, waited.exit_code) == ("error", 1)
        assert "[sandcell] fine" not in waited.observation.splitlines()
        assert "was killed" in box.shell("kill %1").observation
        assert box.shell("jobs").observation.count("Job ") == 2
        assert not box.shell("job read 9").ok
        # Words that come late are judged, and a snippet's own commands know of no jobs.
        box.shell("job start x=$(echo -delete); find . $x")
        assert "refused" in box.shell("job wait 3").observation
        assert not box.python("import subprocess; subprocess.run('jobs', shell=True, check=True)").ok


HOGS = {
    "memory": "python3 -c \"import time\nx = []\nfor _ in range(60): x.append(b'x' * (4 << 20))\ntime.sleep(60)\"",
    "processes": "for n in $(seq 60); do sleep 60 & done; wait",
    "disk": "head -c 20000000 /dev/zero > large; true",
}


@pytest.mark.parametrize("backend", ["bubblewrap", "docker"], indirect=True)
def test_whoever_breaks_a_limit_is_the_one_that_is_ended(backend):
    limits = Limits(memory_mb=200, processes=40, disk_mb=8, output_chars=1000)
    with Sandbox(backend, policy=WHOLE, limits=limits) as box:
        box.python("import time; kept = b'x' * (40 << 20)")
        quiet = box.start("sleep 600")
        for limit, command in HOGS.items():
            job = box.start(f"read -r go; {command}")
            if limit == "disk":  # between calls
                job.write("\n")
                job.wait(15)

            def let_it_go(text, job=job, limit=limit):
                if limit != "disk":
                    job.write("\n")
                job.wait(15)

            result = box.python("print(end='.', flush=True); time.sleep(0.3)", on_output=let_it_go)
            assert (job.poll(), job.ending) == (137, limit)
            assert result.ok and result.state == "kept", result.observation
            assert "was ended at the" in result.observation + box.python("len(kept)").observation
        assert "large" not in box.list_files()
        assert (
            box.python("x = [b'x' * (4 << 20) for _ in range(60)]; time.sleep(9)").status == "out_of_memory"
        )
        assert quiet.poll() is None

        flood = box.start("seq 300000")
        assert flood.wait(15) == 0
        text = flood.read()
        assert (
            len(text) <= 1000 and text.startswith("1\n") and text.endswith("300000\n") and "left out" in text
        )


def test_a_job_is_not_paused_but_ends_once_the_sandbox_is_left_alone(any_backend):
    with Sandbox(any_backend, policy=WHOLE, limits=Limits(background_seconds=0.01, job_seconds=1.2)) as box:
        job = box.start("SECONDS=0; while ((SECONDS < 30)); do :; done")
        assert eventually(lambda: not box.core.connection.jobs.are_running)  # which is no use of it
        observation = box.python("1").observation
        assert job.ending == "unused" and "not used for 1.2 s" in observation and "paused" not in observation


def test_every_process_of_a_job_ends_with_it(any_backend):
    with Sandbox(any_backend, policy=WHOLE) as box:

        def holds_the_lock():
            return "held" in box.python(f"import fcntl\n{probe}").stdout

        probe = "with open('lock') as f:\n try: fcntl.flock(f, 6)\n except OSError: print('held')"
        box.write_file("lock", "")
        locker = (
            "python3 -c \"import fcntl, os, time; fcntl.flock(f := open('lock'), 2); {}; time.sleep(60)\""
        )
        job = box.start(locker.format("os.fork() and os._exit(0); os.setsid(); print('up')"))
        read_until(job, "up")
        assert holds_the_lock() and job.poll() is None
        job.kill()
        assert not holds_the_lock() and (job.poll(), job.ending) == (137, "killed")
        assert box.start("kill -9 $PPID; " + locker.format("pass")).wait(15) == 137
        assert not holds_the_lock()

        box.shell("sh -c 'sleep 0.2; exit 4' &")
        assert box.jobs()[-1].wait(15) == 4
        assert box.shell("sleep 600 & echo $! > pid").ok and box.shell("kill $(cat pid)").ok
        assert box.jobs()[-1].wait(15) == 143
        for _ in range(16):
            job = box.start("sleep 600")
        with pytest.raises(JobNotStarted, match="16 jobs"):
            box.start("true")
        assert "was killed" in box.shell("sleep 600 &").error

        kill_supervisor(box)
        assert "ended with its sandbox" in box.python("1").observation and job.poll() == 137


def test_a_stored_session_has_a_jobs_files_and_says_that_it_has_no_jobs(any_backend, tmp_path):
    options = {"policy": WHOLE, "name": "a", "store": tmp_path}
    with Sandbox(any_backend, **options) as box:
        job = box.start("while read -r name; do touch $name; echo made $name; done")
        box.flush()
        job.write("flushed\n")
        read_until(job, "made")
        box.flush()
        with box.fork() as twin:
            assert twin.jobs() == [] and "without its jobs" in twin.python("1").observation
        assert job.poll() is None
        box.close(save=False)
    with Sandbox(any_backend, **options) as box:
        assert "flushed" in box.list_files() and box.jobs() == []
        assert "without its jobs" in box.python("1").observation
        job = box.start("read -r name; touch $name")
        box.flush()
        stored = box.core.connection.persistence.stored
        before = stored.head()
        job.write("unasked\n")
        assert eventually(lambda: stored.head() != before)
        box.close(save=False)
    with Sandbox(any_backend, **options) as box:
        assert "unasked" in box.list_files() and box.python("1").observation == "1"


def test_at_a_server_a_job_keeps_its_session_awake_for_the_stated_time(any_backend):
    flags = "--backend", any_backend, "--idle-seconds", 0.1, "--token-sessions", 1, "--job-seconds", 1.5
    with Served(*flags) as server, ByHand(server) as client:  # which sends nothing by itself
        client.ask(wire.RunShell(script="job start sleep 600", timeout=30))
        assert not eventually(lambda: not server.sessions("awake"), seconds=0.5)
        assert eventually(lambda: not server.sessions("awake"))
        noted = client.ask(wire.RunPython(code="1", timeout=30))
        assert "was not used for 1.5 s" in " ".join(noted.notes)


def test_what_was_lost_before_a_start_is_told_by_the_next_result(any_backend):
    with Sandbox(any_backend) as box:
        first = box.start("true")
        assert first.wait(15) == 0
        kill_supervisor(box)
        box.list_files()
        job = box.start("sleep 600")
        result = box.python("1")
        assert result.state == "lost" and "started anew" in result.observation
        assert job.poll() is None and first.poll() == 0
