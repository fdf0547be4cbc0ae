import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Limits, Sandbox, SandboxError
from sandbox.host import questions


def entries(path):
    return [json.loads(line) for line in path.read_text("ascii").splitlines()]


def test_each_call_is_one_line_with_its_verdict_and_status(any_backend, tmp_path):
    log = tmp_path / "audit.jsonl"
    with Sandbox(any_backend, audit=log) as box:
        box.python("'销\x1b'\n1 / 0")
        box.shell("rm x")
        box.python("import os; os.system('ls')")
    assert [(e["version"], e["tool"], e["input"], e["verdict"], e["status"]) for e in entries(log)] == [
        (1, "python", "'销\x1b'\n1 / 0", "allowed", "error"),
        (1, "terminal", "rm x", "refused", "denied"),
        (1, "python", "import os; os.system('ls')", "allowed", "ok"),
        (1, "terminal", "ls", "allowed", "delegated"),
    ]
    assert entries(log)[0]["duration"] > 0 and stat.S_IMODE(log.stat().st_mode) == 0o600


def test_the_input_is_on_disk_before_it_runs(any_backend, tmp_path):
    log, seen = tmp_path / "audit.jsonl", []
    with Sandbox(any_backend, audit=log) as box:
        box.python("print(end='x')", on_output=lambda text: seen.extend(entries(log)))
    assert [(e["input"], e["status"]) for e in seen] == [("print(end='x')", "started")]


def test_an_older_log_is_kept_closed_to_others_and_shared_safely(any_backend, tmp_path):
    log = tmp_path / "audit.jsonl"
    log.write_text('{"old": 1}')
    log.chmod(0o644)

    def work(number):
        with Sandbox(any_backend, audit=log) as box:
            return [box.python(str(number)) for _ in range(20)]

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    old, *new = entries(log)
    assert old == {"old": 1} and [e["status"] for e in new] == ["ok"] * 60
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_nothing_runs_if_the_log_cannot_be_written(any_backend, tmp_path):
    log = tmp_path / "audit.jsonl"
    with Sandbox(any_backend, audit=log) as box:
        log.unlink()
        log.symlink_to(tmp_path / "elsewhere")
        with pytest.raises(SandboxError, match="audit log"):
            box.python("open('ran', 'w')")
        assert not box.list_files()


@pytest.mark.parametrize(
    "ask",
    ["note('x' * 200_000)", "os.system('rm ' + 'x' * 200_000)", "subprocess.Popen(['echo', 'x' * 9000])"],
)
def test_a_loop_cannot_fill_the_hosts_disk(backend, tmp_path, monkeypatch, ask):
    def note(text: str):
        pass

    monkeypatch.setattr(questions, "_MAX_COMMAND_CHARS", 50_000)
    log = tmp_path / "audit.jsonl"
    with Sandbox(
        backend, audit=log, functions=[note], limits=Limits(function_calls=1, output_chars=100)
    ) as box:
        code = (
            f"import os, subprocess\nfor _ in range(130):\n    try: {ask}\n    except PermissionError: pass"
        )
        assert box.python(code, timeout=120).ok
    assert log.stat().st_size < 400_000
    assert [entry["verdict"] for entry in entries(log)].count("refused") == 100
    assert entries(log)[-1]["input"].endswith("later refusals are not logged]")
