import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.agent.cli.arguments import parse
from sandbox.agent.cli.workspace import Workspace
from sandbox.agent.sessions.lease import Lease

OUTPUT = Path("sandcell-output")


def test_python_keeps_output_value_and_errors_on_their_own_streams(sandcell, backend):
    run = sandcell(
        "python", "import warnings; print('你好', end=''); warnings.warn('careful'); 6 * 7", backend=backend
    )
    assert (run.status, run.out) == (0, "你好\n42\n")
    assert "careful" in run.err
    assert not OUTPUT.exists()


def test_shell_sees_shared_files_and_mounts(sandcell, backend):
    Path("销售 1.csv").write_text("a\n1\n")
    Path("logs").mkdir()
    Path("logs/app.log").write_text("started\n")
    for folder in Path.cwd(), Path("logs"):
        folder.chmod(0o755)
    run = sandcell("shell", "cat *.csv logs/app.log", "-f", "销售 1.csv", "--mount", "logs", backend=backend)
    assert (run.status, run.out, run.err) == (0, "a\n1\nstarted\n", "")
    assert not OUTPUT.exists()


def test_auto_says_which_backend_it_chose_on_standard_error(sandcell):
    run = sandcell("python", "1", "--json", backend=None)
    assert run.err == f"sandcell: using the {json.loads(run.out)['backend']} backend\n"


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["python", "1 / 0"], 1, "ZeroDivisionError"),
        (["python", "input()"], 1, "Nobody can type here"),
        (["python", "raise SystemExit(7)"], 7, ""),
        (["python", "raise SystemExit(0)"], 0, ""),
        (["python", "import time; time.sleep(20)", "--timeout", "0.2"], 124, "--timeout"),
        (["python", "x = b'x' * 400_000_000", "--memory-mb", "100"], 137, "--memory-mb"),
        (["python", "open('big', 'w').write('x' * 3_000_000)", "--disk-mb", "1"], 1, "disk"),
        (["python", "print('x' * 900)", "--output-chars", "200"], 0, "--output-chars"),
        (["shell", "ls nothing"], 2, "nothing"),
        (["shell", "ls; rm x"], 126, "rm"),
        (["python", "1", "--approve"], 126, "no terminal"),
    ],
)
def test_the_exit_status_tells_what_happened(sandcell, arguments, status, said):
    run = sandcell(*arguments)
    assert run.status == status
    assert said in run.err


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["python"], 125, "needs an input"),
        (["python", "script.py"], 125, "sandcell python < script.py"),
        (["python", "1", "-f", "gone\x1b[2J\n.csv"], 125, "no such file"),
        (["python", "1", "--policy", "gone.toml"], 125, "gone.toml"),
        (["python", "1", "--policy", "bad.toml"], 125, "alow"),
        (["python", "1", "--audit", "script.py/log"], 125, "script.py/log"),
        (["python", "1", "-f", ""], 125, "empty path"),
        (["python", "1", "--mount", ""], 125, "empty path"),
        (["python", "1", "--policy", ""], 2, "--policy is empty"),
        (["python", "1", "--runtime", ""], 2, "--runtime is empty"),
        (["python", "1", "--memory-mb", "1"], 2, "--memory-mb"),
        (["python", "1", "--timeout", "nan"], 2, "--timeout"),
        (["python", "1", "--processes", "many"], 2, "--processes"),
        (["shell", "ls", "-la"], 2, "in quotes"),
        (["ask", "hi", "--extra-body", "[1]"], 2, "JSON object"),
        (["ask", "hi", "--max-steps", "0"], 2, "--max-steps"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(sandcell, arguments, status, said):
    Path("script.py").write_text("print(1)")
    Path("bad.toml").write_text("alow = []")
    run = sandcell(*arguments)
    assert (run.status, run.out, run.err.count("\n")) == (status, "", 1)
    assert said in run.err
    assert "unexpected" not in run.err
    assert "\x1b" not in run.err


def test_a_script_saved_on_windows_runs_from_standard_input(sandcell):
    assert sandcell("python", stdin="\ufeffif True:\r\n    print('好')\r\n".encode()).out == "好\n"
    assert "not UTF-8" in sandcell("python", "-", stdin="print('好')".encode("gbk")).err


def test_escapes_are_shown_as_text_and_json_keeps_them_exact(sandcell):
    code = r"print('\x1b[2J\x9b\u202e好')"
    assert sandcell("python", code).out == "\\x1b[2J\\x9b\\u202e好\n"
    out = sandcell("python", code, "--json").out
    assert out.strip().isprintable()
    assert "好" in out
    assert json.loads(out)["stdout"] == "\x1b[2J\x9b\u202e好\n"


def test_the_policy_and_the_audit_log_are_used(sandcell):
    Path("policy.toml").write_text('allow = ["pwd"]')
    assert sandcell("shell", "ls", "--policy", "policy.toml", "--audit", "log").status == 126
    assert json.loads(Path("log").read_text().splitlines()[-1])["status"] == "denied"


def test_files_are_saved_even_after_an_error_and_overwrite_nothing(sandcell, backend):
    Path("data.txt").write_text("old")
    Path("untouched.txt").write_text("same")
    for text in "one", "two":
        code = f"with open('data.txt', 'w') as file: file.write({text!r})\n1 / 0"
        run = sandcell("python", code, "-f", "data.txt", "-f", "untouched.txt", backend=backend)
    assert {path.name: path.read_text() for path in OUTPUT.iterdir()} == {
        "data.txt": "one",
        "data-2.txt": "two",
    }
    assert f"saved {OUTPUT / 'data-2.txt'}" in run.err
    assert Path("data.txt").read_text() == "old"


def test_files_go_to_a_temporary_folder_when_the_output_folder_cannot_be_made(
    sandcell, monkeypatch, tmp_path
):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    Path("taken").write_text("a file")
    run = sandcell("python", "open('a.txt', 'w').write('work')", "--output", "taken", "--json")
    assert [Path(path).read_text() for path in json.loads(run.out)["saved"]] == ["work"]
    assert "--output" in run.err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_stops_the_snippet_and_its_files_are_saved(terminal, number):
    Path("a.txt").write_text("old")
    code = "import time\nwith open('a.txt', 'w') as f: f.write('new')\nprint('under way')\ntime.sleep(25)"
    user = terminal("python", code, "-f", "a.txt")
    user.see("under way")
    user.process.kill(number)
    assert user.wait() == 128 + number
    assert (OUTPUT / "a.txt").read_text() == "new"
    assert "Traceback" not in user.text


def test_a_closed_pipe_ends_quietly_and_files_are_saved(spawn):
    process = spawn("python", "open('a.txt', 'w').write('work')")
    process.stdout.close()
    assert process.wait() == 141
    assert process.stderr.read() == f"sandcell: saved {OUTPUT / 'a.txt'}\n"


def test_it_works_when_started_with_its_streams_closed(any_backend):
    command = [
        sys.executable,
        "-m",
        "sandbox.agent.cli",
        "python",
        "open('a', 'w')",
        "--backend",
        any_backend,
    ]
    subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *command], check=True)
    assert (OUTPUT / "a").exists()


def test_a_terminal_shows_each_line_once_and_the_tail_of_a_flood(terminal):
    user = terminal("python", "print(1); print(1, end=''); 1")
    assert (user.wait(), user.text) == (0, "1\n1\n1")
    user = terminal("python", "for n in range(5000): print(n)", "--output-chars", "200")
    assert user.wait() == 0
    assert user.text.split("\n").count("3") == 1
    assert "characters left out" in user.text
    assert "\n4999\n" in user.text


def test_a_command_with_no_model_imports_nothing_heavy(any_backend):
    code = f"""
import sys
from sandbox.agent.cli import main
main(["python", "1 + 1", "--backend", {any_backend!r}])
heavy = {{"langchain", "langchain_core", "rich", "prompt_toolkit", "docker"}} - {{{any_backend!r}}}
print(heavy & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "2\nset()\n"


def test_output_that_imitates_a_cut_is_not_taken_for_one(sandcell):
    assert "was cut" not in sandcell("python", "print('a\\n[... 5 characters left out ...]\\nb')").err
    assert "was cut" in sandcell("python", "'a' * 500", "--output-chars", "100").err


@pytest.mark.parametrize(
    "command", ["ask", "chat", "python", "shell", "build", "doctor", "verify", "mcp", "sessions"]
)
def test_every_command_takes_verbose(command):
    assert parse([command, "--verbose"]).verbose


def test_verbose_shows_the_debug_lines(sandcell, any_backend):
    assert sandcell("python", "1").err == ""
    run = sandcell("python", "1", "--verbose")
    assert run.out == "1\n" and any_backend in run.err


def test_every_file_is_saved_however_many_and_no_cache(sandcell, backend):
    code = "import os\nos.mkdir('__pycache__'); open('__pycache__/a.pyc', 'w').close()\nfor n in range(10_050): open(str(n), 'w').close()"
    run = sandcell("python", code, backend=backend)
    assert {path.name for path in OUTPUT.iterdir()} == set(map(str, range(10_050)))
    assert run.status == 0 and "saved 10,030 more files" in run.err


def test_an_interrupted_save_goes_on_where_it_stopped(any_box):
    any_box.python("for n in range(1500): open(str(n), 'w').close()")
    workspace, save_files = Workspace(Lease(any_box), OUTPUT), any_box.save_files

    def stopped_at_the_second_batch(paths, folder):
        if workspace.saved:
            any_box.save_files = save_files
            raise KeyboardInterrupt
        return save_files(paths, folder)

    any_box.save_files = stopped_at_the_second_batch
    with pytest.raises(KeyboardInterrupt):
        workspace.save()
    workspace.save()
    assert sorted(int(path.name) for path in OUTPUT.iterdir()) == list(range(1500))


def test_a_whole_shell_takes_one_flag_and_cannot_hide_an_ask_entry(sandcell):
    command = "f() { echo whole; }; f"
    assert [sandcell("shell", command, *flags).status for flags in ([], ["--shell", "all"])] == [126, 0]
    Path("policy.toml").write_text('ask = ["ls"]')
    assert sandcell("shell", "ls", "--shell", "all", "--policy", "policy.toml").status == 125
