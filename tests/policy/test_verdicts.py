import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import CASES

from sandbox.policy import Policy

SHARED = [json.loads(line) for line in (CASES / "shell.jsonl").read_text(encoding="utf-8").splitlines()]

ALLOWED = r"""
ls -d -- */
ls 2>/dev/null -l
ls |& head -3
(cd logs; ls) 2>&1 | wc -l
[ -f a.csv ] && echo yes || echo no
ls *.{csv,txt} part{1..3}
grep ^a$ a.csv|wc -l
grep -rn --include=*.py -e --force .
grep -A2 -3 --color=never --line-n x a.csv
grep -c $'\xef\xbb\xbf' a.csv
echo a#b 2# \ # == '#' "50$" \$HOME
cat <<< 'some text'
echo oops >&2
ls &>/dev/null
/bin/ls | /usr/bin/wc -l
sort -t, -nrk2 --rev a.csv
sort -- -o
sort -t -o a.csv
sort *
uniq -c a.csv
date -d yesterday +%F
gzip -dc a.gz
printf '%d%%\n' 50
seq -5 5
jq -r --arg k v '.[$k]' a.json
find * -name -delete
find . \( -name a -o ! -size -2 \) -printf '%s\n'
find . -exec cut -d';' -f1 {} \; -print
find . -exec sed -n 1p {} + -execdir uniq {} ';'
ls | xargs sort
ls | xargs awk 'NR == 1'
ls | xargs -I{} sed -n 1p {}
ls | xargs -I{} find ./{} -type f
ls | xargs -i grep -e {} a.csv
sed -E 's|a/(w)|e\1|g; /[/]w x/d; y/we/ew/' a.csv
sed -e :a -e '$!{N;ba}' -e '1i write; e this' a.csv
sed -n 's/a/b/w /dev/stdout' a.csv
awk '$2 > 5 || /a|b/ {print ($2 > 9), "a > b | system"}' a.csv
awk '{print $1 / 2; if ($2 > 1) filesystem++}' a.csv
awk '{print "bad" > "/dev/stderr"}' a.csv
awk '{sub(/[^/]*$/, ""); n /= 2; print}' a.csv
ls "$HOME"; echo $? $((1+1))
FILE=a.csv; sed -n "${n}p" "$FILE" | awk -v k="$k" "{print \$$n}" | head -$n
find "$d" -name "*.$e" -exec grep -l "$p" {} + | xargs -I{} wc -l "$d/{}"
set -euo pipefail; export LC_ALL=en_US.UTF-8; TZ=$z date "+$f"; command -v git
git -C "$d" --no-pager log -n "$n" --author="$a" "$r" -- '*.py'
env TZ=UTC timeout 5 time -v ls
echo 'select 1' | sqlite3 a.db
""".strip().splitlines()

# Each line: what the refusal must name, then the command.
REFUSED = [
    line.split(" :: ")
    for line in r"""
rm :: echo ${x:-`rm a`}
rm :: echo "${x/a/$(rm a)}"
rm :: echo $(( $(rm a) ))
rm :: [[ a == $(rm a) ]]
rm :: case $(rm a) in a) ;; esac
rm :: case a in b) ;; *) rm a; esac
rm :: if false; then :; elif rm a; then :; fi
rm :: a=(x $(rm a))
rm :: cat < <(rm a)
rm :: time ! rm a
$[1+1] :: echo $[1+1]
${!x} :: echo ${!x}
${x@P} :: echo "${x@P}"
${#x:-a} :: echo ${#x:-a}
arithmetic :: echo ${x:$a ) | ( $b}
arithmetic :: echo ${a[1) > 2 | (3]}
-c :: bzip2 -d a.bz2
-l :: unzip -l --version a.zip
fractions :: echo $((1.5 * 2))
arithmetic :: [[ 'a[1]' -eq 1 ]]
PATH :: ((PATH = 1))
PATH :: for PATH in .; do ls; done
PATH :: read PATH
PATH :: echo ${PATH:=.}
PATH :: unset PATH
PATH :: export PATH=.
PATH :: env PATH=. ls
BASH_ENV :: BASH_ENV=a; ls
GIT_DIR :: GIT_DIR=a git log
IFS :: IFS=, ls
export x :: export x
LC_ALL :: LC_ALL=./locale sort a.csv
LC_ALL :: LC_ALL=$x sort a.csv
LANG :: read LANG
LANG :: LANG=zh_TW.BIG5; ls
array :: TZ=(a b)
a[1]=x :: a[1]=x
a[0] :: read 'a[0]'
$x :: read "$x"
$x :: read -d $x y
name :: [[ -v $x ]]
-C :: mapfile -C ls a
set -x :: set -x
extglob :: shopt -s extglob
nullglob :: shopt -s null'glob'
command -v :: command ls
declare :: declare -i n=x
source :: source a
trap :: trap ls EXIT
function f :: function f { ls; }
>( :: ls > >(cat)
`done` :: for f in a; do ls
program's name :: "$x" a
program's name :: timeout 5 $x
program's name :: ls | xargs env
duration :: ls | xargs timeout
program's name :: find . -exec $x {} +
write :: ls > "$x"
>& :: ls >&$x
-o :: sort -o "$x" "$y"
-o :: sort "$x" -o$y
--output :: sort --output="$x"
-delete :: find "$x" -delete
rm :: find "$x" -exec rm "$y" {} +
-i :: sed -i "s/$x/y/" a.csv
-c :: gzip "$x"
-i :: env -i ls
-o :: env time -o a.csv ls
git commit :: git commit -m "$x"
command of `git` :: git $x
git stash :: git stash
git stash :: git stash pop
only list :: git branch new
only list :: git tag v2
expire :: git reflog expire
--help :: git log --help
--ext-diff :: git diff --ext-diff
-O :: git grep -O x
--exec-path :: git --exec-path=. log
--git-dir :: git --git-dir=x log
`--` :: ls | xargs git diff
./ :: git log -- --output=b
-z :: rg -z x
-O :: tar xf a.tar
-c :: tar cf a.tar .
-I :: tar -I sh -tf a.tar
--l :: unzip -l -- --l a.zip
for :: ls | xargs unzip -l
b :: xxd a b
`-` :: pdftotext a.pdf
`-` :: pdftotext *.pdf -
.shell :: sqlite3 a.db '.shell ls'
.testcase :: sqlite3 -cmd '.testcase x' a.db .tables
zipfile :: sqlite3 a.db "create virtual table temp.z using 'zipfile'('b')"
delete :: sqlite3 a.db 'delete from t'
-init :: sqlite3 -init x a.db .tables
SQL :: ls | xargs sqlite3 a.db
--with NAME :: pip install polars
--with NAME :: python3 -m pip install polars
--allow-tests :: python -m pytest
ls() :: ls() (rm a); ls
rm :: r\m a
rm :: $'\x72m' a
rm :: {rm,a}
rm :: (ls; (rm a))
r? :: r? a
/tmp/bin/ls :: /tmp/bin/ls
/bin/../tmp/ls :: /bin/../tmp/ls
LD_PRELOAD=x :: LD_PRELOAD=x ls
~root :: ls ~root
braces :: echo {a,{b,c}}
'b :: echo "a" 'b
( -name :: find . ( -name a )
a.csv :: ls >> a.csv
a.csv :: ls >& a.csv
a.csv :: > a.csv
a.csv :: (ls) 2>a.csv
1< :: ls 1<a.csv >/dev/stdout
1>& :: ls <a.csv 1>&0 >/dev/stdout
3> :: ls 3>/dev/null
network :: cat </dev/tcp/127.0.0.1/9
-o :: sort -rno a.csv a.csv
-o :: sort a.csv -oa.csv
--out :: sort --out a.csv a.csv
--compress-prog :: sort --compress-prog=sh a.csv
-o :: sort {-o,a.csv} a.csv
single quotes :: sort -k * a.csv
in full :: grep --co x
-i :: sed -ni p a.csv
--in :: sed p a.csv --in
-f :: sed -f script a.csv
-o :: tree -ao a.csv
-C :: file -C
-l :: diff -l a b
-s :: date -s 12:00
01011200 :: date 01011200
-c :: gzip a.csv
script.py :: python3 --version script.py
-v :: printf -v PATH .
%n :: printf %n PATH
format :: printf *
-v :: test -v 'a[$(rm a)]'
b.csv :: uniq a.csv b.csv
cat *.txt | uniq :: uniq *
xargs :: ls | xargs uniq
{} :: find . -exec uniq {} +
script :: sed *
script :: awk -F, *
script :: ls | xargs sed -n
script :: ls | xargs -I{} sed {} a.csv
script :: ls | xargs -I{} sed -e 's/a/{}/' a.csv
script :: find . -exec awk {} a.csv \;
program's name :: ls | xargs -I{} {} a
program's name :: ls | xargs -I ls ls
./{} :: ls | xargs -I{} find {}
action :: ls | xargs find .
option :: ls | xargs -I{} sort -{} a.csv
marker :: ls | xargs -I- sort -
xargs :: ls | xargs -I{} -L1 uniq {}
xargs :: ls | xargs xargs
--process-slot-var :: ls | xargs --process-slot-var=PATH ls
-fprint :: find . -fprint a.csv
-ok :: find . -ok ls \;
-exec :: find . -exec echo * -delete -name \;
-exec :: find . -exec grep {} -i + -- -delete -name \;
-o :: find . -exec sort -o a.csv {} \;
-delete :: find . -exec echo {} + -delete
`w` :: sed -n '1w b' a.csv
`w` :: sed 's/[/]/x/g w b' a.csv
`w` :: sed -e '1i\\' -e 'w b' a.csv
`W` :: sed '\,a,I,+2!{W b' a.csv
`e` :: sed 's/.*/rm a/e' a.csv
`e` :: sed ':a;1e rm a' a.csv
`>` :: awk '{print $1 > "b"}' a.csv
`>` :: awk '{printf("%s", $1) >> "b"}' a.csv
`>` :: awk '{print > "/dev/stderr" "/../../tmp/b"}' a.csv
`>` :: awk 'BEGIN {for (print > "b"; 0;);}'
`|` :: awk '{print | "sh"}' a.csv
`|` :: awk 'BEGIN {"rm a" | getline}'
`@` :: awk 'BEGIN {f = "sys" "tem"; @f("rm a")}'
system :: awk '{n = a / system("rm a") / 2}' a.csv
system :: awk '{n = a++ / system("rm a") / 2}' a.csv
system :: awk '{if (1) /"/; system("rm a") #"}' a.csv
system :: awk 'BEGIN {print 1system("rm a")}'
system :: awk '/[/]"/ {system("rm a")} #"' a.csv
-f :: awk -f program a.csv
network :: awk 1 /inet/tcp/0/127.0.0.1/9
""".strip().splitlines()
] + [
    ["rm", "ls # a comment \\\nrm a"],
    ["rm", "ls | sort | uniq\nrm a"],
    ["rm", "r\\\nm a"],
    ["rm", "cat <<END\n`rm a`\nEND"],
    ["`>`", "awk '{print $1,\n$2 > \"b\"}' a.csv"],
    ["rm", "cat <<END\n  $(rm a)\nEND"],
    ["rm", "cat <<'END'\ntext\nEND\nrm a"],
    ["not understood", "echo $\\\n'a'"],
    ["\\r", "ls\r\npwd"],
    ["\\x00", "ls \0"],
    ["\\ud800", "ls \ud800"],
    ["empty", " # nothing\n"],
]


# tests/policy/test_late_checks.py runs the late ones.
@pytest.mark.parametrize(
    "case", [case for case in SHARED if not case.get("late")], ids=lambda case: case["command"]
)
def test_each_shared_case_gets_its_verdict(case):
    verdict = Policy().check(case["command"])
    assert verdict.allowed is case["allowed"]
    assert case.get("reason_names", "") in verdict.reason


@pytest.mark.parametrize("command", ALLOWED)
def test_inspection_is_allowed(command):
    verdict = Policy().check(command)
    assert (verdict.allowed, verdict.reason) == (True, "")


@pytest.mark.parametrize(("named", "command"), REFUSED, ids=ascii)
def test_a_refusal_names_the_fault_and_leaves_nothing_to_run(named, command):
    verdict = Policy().check(command)
    assert (verdict.allowed, verdict.needs_approval, verdict.script) == (False, False, "")
    assert named in verdict.reason and len(verdict.reason) < 240


def test_a_refusal_says_what_would_work():
    assert "Use `grep`" in Policy().check("ag x").reason
    assert "Allowed programs: ls, pwd." in Policy(allow=["ls", "pwd"]).check("rg x").reason
    assert "from Python" in Policy().check("sort -o x").reason
    assert "--reverse" in Policy().check("sort --revrese x").reason
    assert "`sha256sum`" in Policy().check("sha256sm x").reason


def test_a_refusal_is_short_and_holds_no_control_characters():
    reason = Policy(allow=["ls"]).check("'\x1b[2J" + "a" * 5000 + "'").reason
    assert reason.isprintable() and len(reason) < 200


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("echo " + "a" * 10_000, "10,000 characters"),
        ("( " * 9 + "ls" + " )" * 9, "8 deep"),
        ("ls|" * 3000, "500 operators"),
        ("".join(f"xargs -I Q{n}Z " for n in range(500)) + "ls", "8 deep"),
        ("echo " + "{a,b}" * 100, "2000"),
        ("echo {1..999999999}", "2000"),
        ("echo" + " {1..999}" * 900, "2000 words"),
        ("echo " + "$(" * 3000 + ")" * 3000, "8 deep"),
        ("echo " + "${x:-" * 1500 + "}" * 1500, "8 deep"),
        ("echo $((" + "a[" * 3000 + "))", "8 deep"),
        ("if " * 3000, "8 deep"),
        ("echo $((" + "(" * 3000, "500 operators"),
        ("[[ " + "! " * 3000, "500 operators"),
        ("echo " + "$x" * 3000, "500 operators"),
        ("echo {1..999}${x:-" + "$x" * 400 + "}", "100,000 characters"),
        ("echo" + (" {1..99}" + "a" * 900) * 9, "100,000 characters"),
    ],
    ids=lambda text: text[:16],
)
def test_an_oversized_command_is_refused_at_a_stated_limit(command, limit):
    verdict = Policy().check(command)
    assert not verdict.allowed and limit in verdict.reason


def test_arguments_that_no_shell_reads_are_plain_text():
    verdict = Policy().check_argv(["/usr/bin/echo", "*", "$HOME", "; rm a", "\udcff"])
    assert verdict.script == "/usr/bin/echo '*' '$HOME' '; rm a' $'\\xff'"


@pytest.mark.parametrize("argv", [["rm", "a"], ["sh", "-c", "ls"], ["sort", "-o", "a"], ["./ls"], ["ls -l"]])
def test_an_argument_list_gets_the_refusal_of_the_same_command(argv):
    verdict = Policy().check_argv(argv)
    assert not verdict.allowed
    assert verdict.reason == Policy().check(" ".join(f"'{word}'" for word in argv)).reason


def test_an_empty_argument_list_is_refused():
    assert not Policy().check_argv([]).allowed


def test_making_a_policy_loads_neither_the_parser_nor_the_rules():
    code = "import sys, sandbox.policy as p; p.Policy(); print({'sandbox.policy.syntax', 'tomllib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_no_pattern_repeats_a_group_possessively():
    # Python 3.11.2, which Debian 12 ships, matches those wrongly: it refused every sed substitution.
    sources = list((Path(__file__).parents[2] / "sandbox" / "policy").glob("*.py"))
    assert sources
    assert [path.name for path in sources if re.search(r"\)[*+?]\+", path.read_text(encoding="utf-8"))] == []


def test_only_an_allowed_test_runner_is_given_a_python_path():
    policy = Policy(also=["pytest", "python -m unittest", "make"])
    for command in "pytest -q", "python -m unittest":
        verdict = policy.check(f"PYTHONPATH=src {command}")
        assert verdict.allowed and re.search(rf" PYTHONPATH=\S+ {command}$", verdict.script)
    for command in "make", "ls pytest", "python -V", "python -m pytest", "'python -m' unittest", "$x pytest":
        assert not policy.check(f"PYTHONPATH=src {command}").allowed
    assert not policy.check("LD_PRELOAD=x pytest").allowed
    assert "Policy(also=['pytest'])" in Policy().check("PYTHONPATH=src pytest").reason
