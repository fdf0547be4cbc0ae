"""The policy against the real shell and programs, inside a sandbox. SEEDS=20 makes a longer run."""

import os
import random
import re
import shlex

import pytest
from support import need

from sandbox import Policy, Sandbox
from sandbox.policy.options import allowed_options, rules

SEEDS = range(int(os.environ.get("SEEDS", "1")))
FILES = {
    "a.csv": "b,2\na,1\nb,2\n",
    "b.csv": "c,3\n",
    "my file": "x y\n",
    "销量.txt": "甲\n",
    "logs/l.log": "ok\n",
}
TRAPS = ["-delete", "-i", "-oa.csv", "--output=b.csv", "-n", ";", "!", "w made", "e canary", "-v"]
STATE = "find . -printf '%p %m %s %T@\\n' | sort; cat $TMPDIR/started; : > $TMPDIR/started"
# Each program on the path notes its name and then runs. `canary` stands for a program that must not.
RECORDER = r"""
mkdir $TMPDIR/bin; : > $TMPDIR/started; real=$PATH
printf '#!/bin/sh\necho "@${0##*/}" >> $TMPDIR/started\nexec "$(PATH=%s; which "${0##*/}")" "$@"\n' "$real" > $TMPDIR/note
chmod +x $TMPDIR/note
for name in canary "$@"; do ln -s $TMPDIR/note "$TMPDIR/bin/$name"; done
"""

COMMANDS = r"""ls ¦ ls -1d ¦ cat ¦ wc -l ¦ head -n1 ¦ head -2 ¦ tail -qn 1 ¦ sort ¦ sort -t, -rk2 ¦ uniq ¦ md5sum
    cut -d, -f1 ¦ grep -c b ¦ grep --with-f -e a ¦ sed ¦ sed -n 1p ¦ awk ¦ awk -F, '{print $1}' ¦ echo
    printf '[%s]' ¦ printf ¦ test ¦ basename ¦ paste -sd, ¦ find ¦ find . -name ¦ find . -type f -exec
    xargs ¦ xargs -I{} ¦ xargs -n1 ¦ ls | xargs -d '\n' ¦ ls | xargs -I{} ¦ canary ¦ tee ¦ rm"""
WORDS = r"""a.csv ¦ b.csv ¦ 'my file' ¦ my\ file ¦ 销量.txt ¦ logs ¦ * ¦ *.csv ¦ ?.csv ¦ [ab].csv ¦ */* ¦ -
    {a,b}.csv ¦ {} ¦ {} + ¦ {} \; ¦ -- ¦ -o ¦ -i ¦ -n ¦ -delete ¦ --output=made ¦ made ¦ 'w made' ¦ < a.csv
    > made ¦ 2>&1 ¦ 2>/dev/null ¦ >/dev/null ¦ >/dev/stdout ¦ 1<a.csv ¦ $(canary) ¦ # c"""
COMMANDS, WORDS = (re.split(r" ¦ |\n +", table) for table in (COMMANDS, WORDS))
SYNTAX = [*"aab12   \t\n'\"\\$#*?[]{},.=~!^-;|&()<>`é\r", "\\\n", "$'", "\\x41", "{a,b}", "2>&1", "; echo "]
SED = [*"sy/,[]^\\;\n{}! #:aipgwe1$b", "s/a/b/", "s/a/", "[/]", "[:alpha:]", "/a/", "w made", "e canary"]
AWK = [
    *'/"\\[]#;\n,(){}$1x ',
    *("print ", "print x", "x++", "if (1) ", "length", "/a/", '"a"', "[/]", "\\\n", " / ", "/=", "x = "),
    *('system("canary")', ' > "made"', ' | "canary"', '"canary" | getline', "||", '/"/', '#"', "#/"),
]


def command_line(chance):
    def command():
        parts = [chance.choice(COMMANDS)]
        if re.search("xargs|-exec", parts[0]):
            parts.append(chance.choice(COMMANDS))
        return " ".join(parts + chance.choices(WORDS, k=chance.randint(0, 3)))

    line = command()
    for _ in range(chance.randint(0, 2)):
        line = chance.choice(["{} | {}", "{}&&{}", "{} || {}", "{};{}", "{}\n{}", "({}) | {}"]).format(
            line, command()
        )
    return line


def soup(chance, pieces, most):
    return "".join(chance.choices(pieces, k=chance.randint(1, most)))


def allowed(generate, count, seed):
    chance, found = random.Random(seed), {}
    while len(found) < count:
        if (verdict := Policy().check(command := generate(chance))).allowed:
            found[command] = verdict.script
    return found


def bash(box, script, *arguments):
    return box.shell(shlex.join(["bash", "-c", script, "bash", *arguments]), timeout=120)


@pytest.fixture(params=["docker", "bubblewrap"])  # the image's programs, and the host's
def shell(request):
    """The reference is bash itself, which this sandbox allows; the policy under test is the default one."""
    with Sandbox(need(request.param), policy=Policy(also=["bash"])) as box:
        for name, text in FILES.items():
            box.write_file(name, text)
        yield box


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_allowed_prints_what_bash_prints(shell, seed):
    commands = allowed(command_line, 80, f"{shell.backend}{seed}")
    commands |= allowed(
        lambda chance: "printf '[%s]' " + soup(chance, SYNTAX, 9), 120, f"{shell.backend}{seed}"
    )
    printed = 0
    for command in commands:
        # Errors may be worded differently, and a redirect inside a pipeline races with its neighbours.
        ours, theirs = shell.shell(command), bash(shell, command)
        if "2>&1" not in command or command.startswith("printf '[%s]'"):
            assert (ours.stdout, ours.exit_code == 0) == (theirs.stdout, theirs.exit_code == 0), command
        printed += bool(ours.stdout)
    assert printed > len(commands) / 2


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_allowed_changes_nothing_and_starts_only_listed_programs(shell, seed):
    for name in TRAPS:
        shell.write_file(name, "-oa.csv\n-delete\nw made\n")
    listed = {name for name, rule in rules().items() if not rule.writes}
    bash(shell, RECORDER, *listed, "rm", "tee", "sh", "pr")
    before = bash(shell, STATE).stdout
    seed = f"{shell.backend}{seed}"
    scripts = allowed(command_line, 100, seed)
    scripts |= allowed(lambda chance: shlex.join(["sed", "-e", soup(chance, SED, 8), "a.csv"]), 40, seed)
    scripts |= allowed(lambda chance: shlex.join(["awk", f"{{{soup(chance, AWK, 8)}\n}}", "a.csv"]), 40, seed)

    def effects(script):
        run = 'PATH=$TMPDIR/bin /usr/bin/timeout 2 "$BASH" -c "$1" >/dev/null 2>&1'
        lines = bash(shell, f"{run}; {STATE}", script).stdout.splitlines(keepends=True)
        started = {line[1:].strip() for line in lines if line.startswith("@")}
        return "".join(line for line in lines if not line.startswith("@")) != before, started

    seen = set()
    for command, script in scripts.items():
        changed, started = effects(script)
        assert not changed and started <= listed, command
        seen |= started
    assert {"find", "xargs", "sed", "awk", "sort"} <= seen
    assert effects("sed '1e canary' a.csv") == (False, {"sed", "canary"})  # the instruments do work
    assert effects("sort *a.csv")[0]


@pytest.mark.parametrize(
    ("command", "printed"),
    [
        ("wc -l *.csv", "1 -oa.csv\n3 a.csv\n1 b.csv\n5 total\n"),
        ("sort *a.csv", "a,1\nb,2\nb,2\ntrap\n"),
        ("sed -n 1p *i", "trap\n"),
        ("awk 1 *n", "trap\n"),
        ("find *delete", "./-delete\n"),
        ("echo *n", "./-n\n"),
        ("echo -oa.csv | xargs sort", "trap\n"),
        ("echo -i | xargs -I{} sed {} -e p -n", "trap\n"),
        ("echo -oa.csv | xargs -I{} -L1 sort b.csv", "c,3\ntrap\n"),
        ("echo -v | xargs grep trap *n", "-n:trap\n-v:trap\n"),
    ],
)
def test_a_file_named_like_an_option_stays_a_file(any_box, command, printed):
    for name, text in (FILES | dict.fromkeys(set(TRAPS) - {"--output=b.csv"}, "trap\n")).items():
        any_box.write_file(name, text)
    result = any_box.shell(command)
    assert (re.sub("(?m)^ +", "", result.stdout), result.files) == (printed, [])


def test_the_rules_agree_with_the_programs_on_which_options_take_a_value(shell):
    # If they did not, a checked value could be read as an option, or the guarding `--` as a value.
    probe = r"""cd $TMPDIR; program=$1; shift; type $program >/dev/null || exit
        for option; do
            [[ $program$option = tail-[fF] || $option = --follow ]] && continue  # these would wait
            $program $option >/dev/null 2>error
            read -r line <error; [[ $line = *'requires an arg'* ]] && echo " $option"
        done"""
    compared = 0
    for program, rule in rules().items():
        if rule.verbatim or rule.values_apart or program.endswith("awk"):
            continue
        listed = {name: arity for name, arity in allowed_options(rule, True).items() if name != "-NUM"}
        result = bash(shell, probe, program, *listed)
        if "not found" not in result.stderr:
            assert set(result.stdout.split()) == {name for name in listed if listed[name] == "="}, program
            compared += 1
    assert compared > 40
