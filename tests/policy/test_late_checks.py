"""Words that only come when a script runs: they are checked then, and are never code."""

import json
import time

import pytest
from support import CASES, need_programs_in

from sandbox import Policy, Sandbox
from sandbox.guest.supervisor import shell_state
from sandbox.wire.messages import ShellVariable, TerminalState

SHARED = [json.loads(line) for line in (CASES / "shell.jsonl").read_text(encoding="utf-8").splitlines()]
LATE = [
    *(case["command"] for case in SHARED if case.get("late")),
    "find . $(cat words)",
    "while read -r o; do find . $o; done < words",
    'for f in -*; do find . "$f"; done',
    'a=(-o a.csv); sort "${a[@]}" a.csv',
    "IFS=,; o=a.csv,-oa.csv; sort $o",
    's="w made"; sed "$s" a.csv',
    "o='-exec rm {} +'; find . $o",
    "o='a.csv made'; uniq $o",
    'o=-v; [ "$o" "a[\\$(rm a.csv)]" ]',
    'o=-v; printf "$o" PATH .',
    "o=--output=made; git log $o",
    "o=/inet/x; awk 1 $o",
    "shopt -s nullglob; find . -name *.none -name -delete",
    "t=/dev/tcp/; cat < $t",
    "echo $(echo $(o=-delete; find . $o); echo inside)",
    "o=-delete; cat <(find . $o)",
    "o=-delete; find . $o 2>/dev/null | cat || true",
    "wc $(seq 200000)",
]
# Each would run the substitution in $x, if bash were given it as written.
EVALUATING = """echo $((x)) ¦ echo $(($x)) ¦ ((x++)) ¦ ((y = x)) ¦ ((++x = 1)) ¦ p=++; (($p x = 1)) ¦ echo $((x[0]))
    [[ $x -eq 1 ]] ¦ [[ 1 -lt x ]] ¦ echo ${x:x} ¦ echo ${x:0:$x} ¦ echo ${x[x]} ¦ echo ${x[$x]} ¦ echo $((${x:-1}))
    echo $(($(echo "$x"))) ¦ for ((i = 0; i < x; i++)); do :; done ¦ y=x; echo $((y)) ¦ echo $((16#1+$x))
    OPTIND=$x ¦ HISTCMD=$x ¦ read OPTIND <<< "$x" ¦ for OPTIND in "$x"; do :; done ¦ a=([$x]=1) ¦ a=(["$x"]+=1)
    unset y; echo $((${y:=$x} + y)) ¦ TZ=$x; echo $((TZ)) ¦ read <<< "$x"; ((REPLY)) ¦ exit "$x"
    echo $((${#:+$x})) ¦ echo $((${?/0/$x})) ¦ [[ <(echo '$(echo > ran)') -eq 1 ]] ¦ [ "$x" -eq 1 ]"""
EVALUATING = [each.strip() for line in EVALUATING.splitlines() for each in line.split("¦")]


def test_a_late_refusal_stops_the_script_and_shows_what_ran(box):
    files = {"a.csv": "b\na\n", "words": "-delete\n", "-delete": ""}
    for name, text in files.items():
        box.write_file(name, text)
    for command in LATE:
        result = box.shell(f"echo before; ({command}); echo after")
        assert (result.status, result.stdout, result.files) == ("denied", "before\n", []), command
        assert result.observation.startswith("before\n[sandcell] Refused, so the script stopped"), command
    assert box.list_files() == {name: len(text) for name, text in files.items()}
    assert Policy().check("find . -delete").reason in box.shell("o=-delete; find . $o").error


def test_a_value_is_never_evaluated(any_backend):
    value = "x='a[$(echo ran > ran)]'"
    with Sandbox(any_backend) as box:
        for command in EVALUATING:
            assert box.shell(f"{value}; {command}").files == [], command
    with Sandbox(any_backend, policy=Policy(allow=["*"])) as box:  # bash itself does fall for these
        assert sum("ran" in box.shell(f"({value}; {each})").files for each in EVALUATING) > 20


def test_set_e_ends_a_script_quietly(any_box):
    for word in "/dev/null", "-q":  # without a question to the host, and with one
        result = any_box.shell(f"set -e; w={word}; grep -e z $w || :; grep -e z $w; echo on")
        assert (result.exit_code, result.stdout, result.stderr) == (1, "", "")


def test_a_snippets_script_is_checked_as_it_runs(box):
    box.write_file("a", "1\n")
    box.python("import asyncio, os, subprocess\nos.environ['PATH'] = '.'")
    loop = "for o in -l -c; do wc $o a; done; echo $WHO"
    assert box.python(f"subprocess.getoutput({loop!r})").value == repr("1 a\n2 a\n")
    assert (
        box.python(f"subprocess.check_output({loop!r}, shell=True, env=dict(WHO='me'))").value[-6:]
        == r"nme\n'"
    )
    refused = "echo before; o=-delete; (find . $o); echo after"
    for way in (
        "os.system({!r})",
        "subprocess.run({!r}, shell=True)",
        "subprocess.call({!r}, shell=True, preexec_fn=os.setsid)",
    ):
        result = box.python(way.format(refused))
        assert (result.status, result.stdout) == ("denied", "before\n") and "-delete" in result.error, way
    assert box.python(f"await (await asyncio.create_subprocess_shell({refused!r})).wait()").value == "-9"
    assert box.list_files() == {"a": 2}


def test_the_parts_of_a_pipeline_get_their_own_answers(box):
    command = 'o=-n1; for i in {1..15}; do seq $i | tail $o | head $o | sed -n "${o#-n}p"; done'
    assert box.shell(command).stdout.split() == [str(number) for number in range(1, 16)]


def test_approval_shows_the_final_words(any_backend):
    asked = []

    def approve(approval):
        asked.append(approval.input)
        return {"rm 'b c.tmp'": False, "rm d": "rm e"}.get(approval.input, True)

    with Sandbox(any_backend, policy=Policy(ask=["rm"]), approve=approve) as box:
        for name in "a.tmp", "b c.tmp", "d", "e", "-r.x":
            box.write_file(name, "")
        result = box.shell('for f in *.tmp; do rm "$f"; echo "$f"; done')
        assert (result.status, result.stdout) == ("denied", "a.tmp\n") and "declined" in result.error
        assert box.shell("f=d; rm $f").ok and box.shell("rm *.x").ok
        assert asked == ["rm a.tmp", "rm 'b c.tmp'", "rm d", "rm ./-r.x"]
        assert sorted(box.list_files()) == ["b c.tmp", "d"]
    with Sandbox(any_backend, approve_all=True, approve=approve) as box:
        assert box.shell(command := "o=-u; date $o").ok and asked[4:] == [command]


def test_a_loop_ends_at_the_time_limit(box):
    started = time.monotonic()
    assert (
        box.shell("o=-u; for i in $(seq 99999); do date $o >/dev/null; done", timeout=0.3).status == "timeout"
    )
    assert time.monotonic() - started < 5 and box.shell("o=-s; uname $o").stdout == "Linux\n"


def test_variables_last_and_reach_no_program(box):
    need_programs_in(box, "xxd")
    box.shell(
        """a="it's \\$(x)"; b=(1 '2 3'); c=$'\\xff\\n'; none=(); export TZ=Asia/Tokyo; gone=1; exit 3"""
    )
    box.shell("unset gone; (a=inner)")
    shown = box.shell('printf "[%s]" "$a" "${b[@]}" "${#none[@]}" "${gone-unset}" $#; echo -n "$c" | xxd -p')
    assert shown.stdout == "[it's $(x)][1][2 3][0][unset][0]ff0a\n"
    assert box.shell("date -d @0 +%H; printenv | grep -c '$(x)'").stdout == "09\n0\n"
    assert "so unset: big" in box.shell("big=$(seq 99999)").observation
    assert box.shell('echo "${#big} $b"').stdout == "0 1\n"
    box.reset()
    assert box.shell('echo "[$a]"').stdout == "[]\n"


def test_a_saved_state_gives_back_only_what_a_script_could_have_set():
    saved = {
        "PATH": ["."],
        "LC_ALL": ["./x"],
        "a;ls": ["1"],
        "TZ": ["a", "b"],
        "nul": ["\0"],
        "odd": ["\ud800"],
    }
    saved |= {"big": ["x" * 200_000], "LD_PRELOAD": ["$(ls)"]}
    state = TerminalState(
        variables=[ShellVariable(name=n, values=v, exported=True) for n, v in saved.items()]
    )
    assert shell_state.restore(state, "rules") == ("v_LD_PRELOAD=${1}; set --; ", ["$(ls)"])


def test_a_command_reads_the_input_that_it_is_given(box):
    assert box.shell("sort", stdin="é\na\n").stdout == "a\né\n"
    assert box.shell("o=-c; wc $o", stdin=b"\xff" * 300_000).stdout == "300000\n"
    assert box.shell("head -c 1", stdin="x" * 300_000).stdout == "x"
    with pytest.raises(TypeError, match="stdin"):
        box.shell("cat", stdin=1)


def test_the_whole_shell_runs_anything_and_keeps_its_variables(backend):
    with Sandbox(backend, policy=Policy(allow=["*"])) as box:
        assert box.shell('f() { mkdir "$1" & wait; }; eval f d; cd d; export A=1; B=(x y); PATH=$PATH:/x').ok
        assert box.shell("sh -c 'echo $A ${PATH##*:}' > out; cat out; echo ${B[1]}").stdout == "1 /x\ny\n"
        assert box.shell("echo 'open").exit_code == 2
        assert "--with NAME" in box.shell("pip install --no-index no-such-package").stderr
        code = "import subprocess\nsubprocess.check_output(['sh', '-c', 'rm d/out; echo $Q'], env={'Q': 'q'})"
        assert box.python(code).value == r"b'q\n'" and box.list_files() == {}
