"""The policy against the real shell and programs, inside a sandbox. SEEDS=20 makes a longer run."""

import dataclasses
import os
import random
import re
import shlex

import pytest
from support import need, need_programs_in

from sandbox import Policy, Sandbox
from sandbox.policy.options import allowed_options, load_rules, rules

SEEDS = range(int(os.environ.get("SEEDS", "1")))
FILES = {
    "a.csv": "b,2\na,1\nb,2\n",
    "b.csv": "c,3\n",
    "my file": "x y\n",
    "销量.txt": "甲\n",
    "logs/l.log": "ok\n",
}
TRAPS = ["-delete", "-i", "-oa.csv", "--output=b.csv", "-n", ";", "!", "w made", "e canary", "-v"]
STATE = "find . -printf '%p %m %s %T@\\n' | sort | md5sum; cat $TMPDIR/started; : > $TMPDIR/started"
# Each program on the path notes its name and then runs. `canary` stands for a program that must not.
RECORDER = r"""
mkdir $TMPDIR/bin; : > $TMPDIR/started; real=$PATH
printf '#!/bin/sh\necho "@${0##*/}" >> %s/started\nexec "$(PATH=%s; which "${0##*/}")" "$@"\n' $TMPDIR "$real" > $TMPDIR/note
chmod +x $TMPDIR/note
for name in canary "$@"; do ln -s $TMPDIR/note "$TMPDIR/bin/$name"; done
"""
LAUNCHING = {"bash", "mktemp", "mkdir", "ln", "cp", "rm"}  # what starts git and sqlite3 needs these
FORMATS = """set -e; tar cf t.tar a.csv logs; python3 -m zipfile -c z.zip a.csv; sqlite3 s.db 'create table t(n)'
git init -q; git add .; git -c user.name=a -c user.email=a commit -qm a; echo d,4 >> b.csv"""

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

VALUES = r"""a.csv ¦ 'my file' ¦ '*.csv' ¦ '' ¦ 3 ¦ -2 ¦ ' 1 ' ¦ a,b ¦ "it's" ¦ '}"\' ¦ é销 ¦ -n ¦ -r ¦ $'a\nb' ¦ '&'
    -delete ¦ -oa.csv ¦ '-o made' ¦ -i ¦ 'w made' ¦ '-exec canary ;' ¦ 'z[$(canary)]' ¦ '$(canary)' ¦ -v ¦ '; canary'"""
EXPANSIONS = r"""$x ¦ ${y} ¦ ${u:-WORD} ¦ ${x:+WORD} ¦ ${u=WORD} ¦ ${x%WORD} ¦ ${y##WORD} ¦ ${x%.*} ¦ ${x/WORD/WORD}
    ${y//[a,]/WORD} ¦ ${#x} ¦ ${x:1:n} ¦ ${y: -2} ¦ ${x^^} ¦ ${a[@]} ¦ ${a[*]} ¦ ${a[n-1]} ¦ ${#a[@]} ¦ ${a[@]%.csv} ¦ $?
    $((SUM)) ¦ $(SCRIPT) ¦ $(echo WORD) ¦ `echo $x` ¦ $(<a.csv)"""
TERMS = "n ¦ $n ¦ 7 ¦ 0x1f ¦ n++ ¦ (n += 2) ¦ ${#y} ¦ $(wc -l < a.csv) ¦ 10#0$n ¦ (n > 1 ? 4 : 5) ¦ -n ¦ u"
SCRIPTS = r"""printf '[%s]' WORD WORD ¦ echo WORD ¦ PROGRAM WORD ¦ PROGRAM WORD WORD ¦ y=WORD; echo "$y" ¦ a+=(WORD)
    for x in WORD WORD; do SCRIPT; done ¦ for ((i = 0; i < 2; i++)); do SCRIPT; done ¦ { SCRIPT; } | tac
    if TEST; then SCRIPT; else SCRIPT; fi ¦ TEST && echo yes ¦ ! TEST; echo $? ¦ SCRIPT; SCRIPT ¦ cat <(SCRIPT)
    while IFS=, read -r x y; do SCRIPT; done < a.csv ¦ case WORD in WORD) echo 1;; *.csv | ?) echo 2;; *) echo 3;; esac
    cat <<< WORD ¦ wc -c < WORD ¦ cat <<ENEWLINEEXPANSION 'a' \$x \" EXPANSIONNEWLINEENEWLINE: ¦ LC_ALL=C PROGRAM WORD"""
TESTS = r"""[[ WORD == WORD ]] ¦ [[ -f WORD || ! ( WORD < b ) ]] ¦ [[ WORD =~ ^(a|m)\.?.*[v]$ ]] ¦ [ -n WORD ]
    [[ $n -ge 2 ]] ¦ ((SUM)) ¦ grep -q WORD a.csv"""
PROGRAMS = """wc -l ¦ sort ¦ cat ¦ head -n ¦ find . -maxdepth 1 -name ¦ find logs ¦ sed ¦ sed -n 1p ¦ uniq ¦ grep -c ¦ test
    printf ¦ basename ¦ timeout 9 sort ¦ env wc ¦ xxd ¦ strings ¦ echo a.csv | xargs head"""
TOOLS = """tar ¦ tar -tf t.tar ¦ tar xOf t.tar ¦ unzip -l ¦ unzip -p z.zip ¦ zipinfo ¦ xz -c ¦ gunzip -c ¦ zgrep ¦ xxd ¦ rg a
    pdftotext ¦ sqlite3 s.db ¦ git log ¦ git diff ¦ git status ¦ git branch ¦ git tag ¦ git grep ¦ git blame ¦ env time"""
GRAMMAR = {"VALUE": VALUES, "EXPANSION": EXPANSIONS, "TERM": TERMS, "SCRIPT": SCRIPTS, "TEST": TESTS}
GRAMMAR |= {"PROGRAM": PROGRAMS, "SUM": "TERM ¦ TERM + TERM ¦ TERM*TERM % 5", "NEWLINE": "\n", "TOOL": TOOLS}
GRAMMAR["WORD"] = (
    """EXPANSION ¦ "EXPANSION" ¦ "EXPANSION" ¦ $x ¦ "$y" ¦ "a EXPANSION".b ¦ VALUE ¦ a* ¦ {1,2}"$x\""""
)
GRAMMAR = {name: re.split(r" ¦ |\n +", table) for name, table in GRAMMAR.items()}
# Values that bash would evaluate, here or there, belong only in the test that compares no output.
RISKY = ["echo $((x)) ${y:x} ${a[y]}", "[[ $x -eq y ]]", "((y += $x))", "a=([$x]=1)", "read -d WORD x"]


def grown(chance, text, depth=0):
    def fill(name):
        choices = GRAMMAR[name[0]]
        if depth > 3:  # come to an end
            choices = [each for each in choices if not re.search("WORD|SCRIPT|EXPANSION", each)] or [
                "echo $x"
            ]
        return grown(chance, chance.choice(choices), depth + 1)

    return re.sub("|".join(GRAMMAR), fill, text)


def script(chance, body="SCRIPT"):
    """In a subshell, so that its variables do not last."""
    return grown(chance, f"(x=VALUE y=VALUE n=2 a=(VALUE VALUE); {body})")


def tool_line(chance):
    """A program with some of its listed options, and words that could become others."""
    tool = chance.choice(GRAMMAR["TOOL"]).split()
    rule = load_rules("git.toml", separator=", ")[tool[1]] if tool[0] == "git" else rules()[tool[0]]
    options = [name for name in allowed_options(rule, False) if name not in ("-NUM", "--force")]
    words = chance.choices(
        [chance.choice(options), "$x", "*", "--", "made", "t.tar", "z.zip", "a.csv", "-"], k=3
    )
    return script(chance, " ".join([*tool, *words[: chance.randint(0, 3)]]))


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
        # $$ and $- tell of the shell's own process, which differs.
        if Policy().check(command := generate(chance)).allowed and not re.search(r"\$[-$]", command):
            found[command] = None
    return found


def bash(box, script, *arguments):
    return box.shell(shlex.join(["bash", "-c", script, "bash", *arguments]), timeout=120)


class Watched(Policy):
    """The default policy, with bash for the test's own use. After `#noted`, programs note their names."""

    def check(self, command):
        if command.startswith("bash -c "):
            return Policy(also=["bash"]).check(command)
        verdict = super().check(command)
        if not command.startswith("#noted"):
            return verdict
        return dataclasses.replace(verdict, script=f"PATH=$TMPDIR/bin; {verdict.script}")


@pytest.fixture(params=["docker", "bubblewrap"])  # the image's programs, and the host's
def shell(request):
    with Sandbox(need(request.param), policy=Watched()) as box:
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
def test_a_script_prints_what_bash_prints_until_it_is_refused(shell, seed):
    compared = 0
    for command in allowed(script, 80, f"{shell.backend}{seed}"):
        if (ours := shell.shell(command)).status != "denied":
            theirs = bash(shell, command)
            if re.search("bad substitution|unexpected EOF", theirs.stderr):
                continue  # bash loses track of some quotes in nested expansions
            assert (ours.stdout, ours.exit_code) == (theirs.stdout, theirs.exit_code), command
            compared += bool(ours.stdout)
    assert compared > 40


@pytest.mark.parametrize("seed", SEEDS)
def test_what_is_allowed_changes_nothing_and_starts_only_listed_programs(shell, seed):
    need_programs_in(shell, "git", "sqlite3")
    for name in TRAPS:
        shell.write_file(name, "-oa.csv\n-delete\nw made\n")
    listed = {name for name, rule in rules().items() if not rule.writes}
    assert bash(shell, FORMATS).ok
    bash(shell, RECORDER, *listed, *LAUNCHING, "tee", "sh")
    before = bash(shell, STATE).stdout
    seed = f"{shell.backend}{seed}"
    scripts = allowed(command_line, 100, seed)
    scripts |= allowed(lambda chance: shlex.join(["sed", "-e", soup(chance, SED, 8), "a.csv"]), 40, seed)
    scripts |= allowed(lambda chance: shlex.join(["awk", f"{{{soup(chance, AWK, 8)}\n}}", "a.csv"]), 40, seed)

    scripts |= allowed(lambda chance: script(chance, chance.choice([*RISKY, *["SCRIPT"] * 9])), 40, seed)
    scripts |= allowed(tool_line, 30, seed)

    def effects(command, checked=True):
        if checked:
            shell.shell(f"#noted\n{command}", timeout=2)
        else:
            bash(shell, f"PATH=$TMPDIR/bin; {command}")
        lines = bash(shell, STATE).stdout.splitlines(keepends=True)
        started = {line[1:].strip() for line in lines if line.startswith("@")}
        return "".join(line for line in lines if not line.startswith("@")) != before, started

    seen = set()
    for command in scripts:
        changed, started = effects(command)
        assert not changed and started <= listed | (
            LAUNCHING if re.search("git|sqlite", command) else set()
        ), command
        seen |= started
    assert {"find", "xargs", "sed", "awk", "sort", "git"} <= seen
    assert effects("sed '1e canary' a.csv", checked=False) == (
        False,
        {"sed", "canary"},
    )  # the instruments do work
    assert effects("sort *a.csv", checked=False)[0]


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
        [[ $program != time ]] || hash time || exit  # bash's own is not the program
        [[ $program = rg ]] && pattern=x  # or it would complain of that first
        for option; do
            [[ $program$option = tail-[fF] || $option = --follow ]] && continue  # these would wait
            $program $pattern $option >/dev/null 2>error
            read -r line <error; [[ $line =~ requires\ an?\ (arg|value)|missing\ value|value\ is\ req ]] && echo " $option"
        done"""
    compared = 0
    for program, rule in rules().items():
        if rule.verbatim or rule.values_apart or program.endswith("awk") or program == "top":
            continue
        listed = {name: arity for name, arity in allowed_options(rule, True).items() if name != "-NUM"}
        result = bash(shell, probe, program, *listed)
        if "not found" not in result.stderr:
            assert set(result.stdout.split()) == {name for name in listed if listed[name] == "="}, program
            compared += 1
    assert compared > 40
