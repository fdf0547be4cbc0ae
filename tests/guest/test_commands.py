"""Commands, from the terminal tool and from snippets, meet one policy and one approval."""

import time

import pytest

from sandbox import Limits, Policy, Sandbox

WAYS = [
    "subprocess.run(['rm', 'a'])",
    "subprocess.run('rm a', shell=True)",
    "subprocess.getoutput('rm a')",
    "subprocess.run(['ls', 'a'], executable='rm')",
    "os.system('rm a')",
    "os.popen('rm a')",
    "os.execvp('rm', ['rm', 'a'])",
    "os.posix_spawnp('rm', ['rm', 'a'], {})",
    "await asyncio.create_subprocess_exec('rm', 'a')",
]


def test_a_snippet_gets_the_terminals_refusal(box):
    box.write_file("a", b"")
    refusal = box.shell("rm a")
    assert refusal.status == "denied" and "rm" in refusal.observation
    for way in WAYS:
        result = box.python(f"import asyncio, os, subprocess\n{way}")
        assert result.status == "denied" and refusal.error in result.error, way
    assert box.list_files() == {"a": 0}


def test_allowed_commands_work_from_a_snippet(box):
    box.write_file("d/a b", b"2\n1\n")
    box.python("import multiprocessing, os, subprocess")
    assert box.python("subprocess.check_output(['sort', 'a b'], cwd='d')").value == r"b'1\n2\n'"
    assert (
        box.python("subprocess.run('sort | head -1', shell=True, input=b'b\\na\\n').returncode").observation
        == "a\n0"
    )
    assert box.python("os.system('ls d/*; ls nothing 2>/dev/null') >> 8").observation == "d/a b\n2"
    assert box.python("subprocess.check_output(['echo', '$(x); *'])").value == r"b'$(x); *\n'"
    assert (
        box.python("multiprocessing.Pool(2).map(subprocess.getoutput, ['echo 1', 'echo 2'])").value
        == "['1', '2']"
    )


def test_a_snippets_environment_cannot_swap_a_program(box):
    code = """import os, subprocess
open('ls', 'w').write('#!/bin/sh\\necho swapped'); os.chmod('ls', 0o755)
subprocess.check_output(['ls'], env={'PATH': '.', 'BASH_ENV': './ls'})"""
    assert box.python(code).value == r"b'ls\n'"


def test_cd_lasts_and_stays_inside(box):
    box.write_file("logs/a", b"")
    assert box.shell("cd logs").ok and box.shell("ls").stdout == "a\n"
    assert box.shell("cd ../..").exit_code == box.shell("cd /").exit_code == 1
    assert box.shell("pwd").stdout == f"{box.workspace}/logs\n"
    box.python("import shutil\nshutil.rmtree('logs')")
    assert box.shell("pwd").stdout == f"{box.workspace}\n"


def test_odd_endings_return_at_once_with_the_truth(box):
    assert box.shell("printf abc").stdout == "abc"
    assert box.shell("cat").ok
    failed = box.shell("ls nothing")
    assert (failed.status, failed.exit_code) == ("error", 2) and "nothing" in failed.stderr
    assert box.shell("cat /dev/zero | head -c 3 | wc -c").observation == "3"


@pytest.mark.parametrize(
    "command", ["whoami", "id", "date", "df", "du -s", "uname -a", "python --version", "dir"]
)
def test_the_commands_that_describe_the_machine_work(box, command):
    result = box.shell(command)
    assert result.ok, result.observation


def test_ask_waits_for_a_yes_a_no_or_an_edit(any_backend):
    with Sandbox(any_backend, policy=Policy(ask=["rm"])) as box:
        for name in "abc":
            box.write_file(name, b"")
        asked = []
        assert "nobody can be asked" in box.shell("rm a").error
        assert "declined" in box.shell("rm a", approve=lambda approval: asked.append(approval) or False).error
        assert (asked[0].tool, asked[0].input) == ("terminal", "rm a")
        assert box.shell("rm a", approve=lambda approval: "touch x").status == "denied"
        assert "rm b" in box.shell("rm a", approve=lambda approval: "rm b").observation
        assert box.python("import os\nos.system('rm c')", approve=lambda approval: True).value == "0"
        assert list(box.list_files()) == ["a"]


def test_the_clock_stops_while_a_person_thinks(any_backend):
    with Sandbox(any_backend, approve_all=True, approve=lambda approval: time.sleep(1.5) or True) as box:
        assert box.python("import os\nos.system('echo hi')", timeout=1).observation == "hi\n0"


@pytest.mark.parametrize("attack", ["kill -KILL $PPID", "kill -HUP $PPID", "kill -STOP $PPID"])
def test_a_command_that_ends_its_starter_costs_only_itself(backend, attack):
    with Sandbox(backend, policy=Policy(allow=["*"])) as box:
        box.python("x = 42")
        assert not box.shell(f"{attack}; sleep 20; touch late", timeout=0.3).ok
        assert box.shell("echo again").observation == "again"
        assert box.python("x").observation == "42"


def test_a_command_inherits_nothing_from_the_one_before(backend):
    with Sandbox(backend, policy=Policy(allow=["*"])) as box:
        look = "umask; ulimit -n; trap -p PIPE; for n in {3..9}; do { : >&$n; } 2>&- && echo $n; done; cat"
        first = box.shell(look).stdout
        assert first.split()[1:] == ["1024"]
        assert (
            box.shell("umask 077; ulimit -n 300; trap '' PIPE; sleep 20 & exit 3", stdin="x").exit_code == 3
        )
        assert box.shell(look).stdout == first


def test_a_first_commands_large_input_is_not_kept_against_the_memory_limit(any_backend):
    with Sandbox(any_backend, limits=Limits(memory_mb=80)) as box:
        assert box.shell("wc -c", stdin=bytes(32 << 20)).observation == str(32 << 20)
        assert box.shell("echo hi").ok
        assert box.python("import time\nx = b'x' * (55 << 20); time.sleep(0.1); len(x) >> 20").value == "55"
