import asyncio
import json
import os
import subprocess
import sys
import threading

import pytest
from support import eventually, kill_supervisor, need

from sandbox import Case, Limits, Policy, Pool, backends
from sandbox.guest.linux import processes

STDIN = "3 4\r\nnaïve \n".encode() + b"\xff\xfe\nlast"
# Each must give the same output, exit status and last line of stderr as in `python program.py`.
SCRIPTS = {
    "input": "print(sum(map(int, input().split())), repr(input('? ')))",
    "open(0)": "print(open(0, 'rb').read())",
    "/dev/stdin": "print(open('/dev/stdin', 'rb').read())",
    "buffer": "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())",
    "text that is not UTF-8": "import sys; sys.stdout.write(sys.stdin.read())",
    "size of the input": "import os; print(os.read(0, os.fstat(0).st_size))",
    "fileinput": "import fileinput; print(sum(1 for _ in fileinput.input()))",
    "end of the input": "while True: input()",
    "streams": "import sys\nfor s in sys.stdin, sys.stdout, sys.stderr: print(s.name, s.mode, s.encoding, s.errors, s.line_buffering, s.isatty())",
    "buffering": "import os; print('late'); os.write(1, b'early')",
    "names": "import os, sys; print(__name__, os.path.basename(__file__), os.path.isabs(__file__), sys.argv, sys.path[0] == os.getcwd(), sorted(globals()))",
    "own source": "import inspect\ndef f(): pass\nprint(open(__file__).read(), inspect.getsource(f))",
    "pickle": "import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))))",
    "last expression": "1 + 1",
    "empty": "",
    "byte order mark": "\ufeffprint(1)\r\nprint(2)\r\n",
    "thread": "import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.02), print('late'))).start()",
    "daemon": "import threading, time\nthreading.Thread(target=time.sleep, args=[60], daemon=True).start(); print(1)",
    "error in a thread": "import threading\nthreading.Thread(target=lambda: 1 / 0).start()",
    "executor": "import concurrent.futures as f; f.ThreadPoolExecutor().submit(print, 1)",
    "processes": "import multiprocessing as m\nif __name__ == '__main__':\n    with m.Pool(2) as p: print(p.map(abs, [-1, -2]))",
    "no children": "import os; os.wait()",
    "atexit": "import atexit, sys; atexit.register(print, 'bye'); print('hi'); sys.exit(3)",
    "finalizer": "class A:\n    def __del__(self): print('gone')\na = A()",
    "finalizer in a module": "import os\nclass A:\n    def __del__(self, write=os.write): write(1, b'gone')\nos.kept = A()",
    "unclosed file": "f = open(1, 'w'); f.write('kept')",
    "unclosed file beside a function": "out = open(1, 'w')\ndef main(): out.write('kept')\nmain()",
    "unclosed file in a class": "class A:\n    out = open('/dev/stdout', 'w')\nA.out.write('kept')",
    "replaced stdout": "import io, sys; sys.stdout = io.TextIOWrapper(sys.stdout.buffer); print('x')",
    "closed stdout": "import sys; print(1); sys.stdout.close()",
    "failed flush": "import os; print(1); os.close(1)",
    "deep recursion": "import sys, threading\nsys.setrecursionlimit(10**6); threading.stack_size(1 << 27)\nf = lambda n: n and 1 + f(n - 1)\nthreading.Thread(target=lambda: print(f(100_000))).start()",
    "recursion to the limit": "import sys\nf = lambda n: n and 1 + f(n - 1)\nprint(sys.getrecursionlimit(), f(996))",
    "recursion over the limit": "f = lambda n: n and 1 + f(n - 1)\nf(1100)",
    "highest limit": "import sys; sys.setrecursionlimit(2**31 - 1); print(sys.getrecursionlimit())",
    "long number": "print(10**5000)",
    "exit": "print(1); exit()",
    "exit with words": "raise SystemExit('no')",
    "exit beyond a byte": "import sys; sys.exit(257)",
    "exit beyond a long": "import sys; sys.exit(2**70)",
    "_exit": "import os; print('kept', flush=True); print('lost'); os._exit(0)",
    "signal": "import os; os.kill(os.getpid(), 15); os.read(os.pipe()[0], 1)",
    "interrupt": "print(1); raise KeyboardInterrupt",
    "excepthook": "import sys; sys.excepthook = lambda *a: print('hook'); 1 / 0",
    "syntax error": "print(1)\ndef f(:",
    "await": "await x",
    "warning": "print(1 is 1)",
}  # fmt: skip
LEAVER = """
import builtins, os, random, sys, tempfile, time
folder = tempfile.gettempdir()
print(hasattr(builtins, "left"), os.getenv("LEFT"), sorted(os.listdir()), os.listdir(folder), os.stat(".").st_mode)
print(os.get_blocking(1), open("data").read() if os.path.exists("data") else "", flush=True)
print(random.random(), file=sys.stderr, flush=True)
builtins.left = os.environ["LEFT"] = "1"
for path in ("data", "program.py", f"{folder}/left"):
    open(path, "w").write("left")
os.chmod(".", 0o711)
os.set_blocking(1, False)
if not os.fork():
    for _ in range(500):
        time.sleep(0.002)
        open("orphan", "w").close()
"""
DOUBLE = "print(int(input()) * 2)"
BURN = "import time\nwhile time.process_time() < {}: pass"


@pytest.fixture(scope="module")
def pool(any_backend):
    with Pool(2, backend=any_backend, limits=Limits(memory_mb=256, output_chars=1000)) as pool:
        yield pool


def statuses(verdicts):
    return [[case.status for case in verdict.cases] for verdict in verdicts]


@pytest.fixture(scope="module")
def by_cpython(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    (folder / "input").write_bytes(STDIN)
    found = {}
    for name, source in SCRIPTS.items():
        (folder / "program.py").write_bytes(source.encode())
        command = [sys.executable, *(() if "exit()" in source else ["-S"]), "program.py"]
        with open(folder / "input") as stdin:
            ran = subprocess.run(
                command, cwd=folder, env={"LANG": "C.UTF-8"}, stdin=stdin, capture_output=True
            )
        found[name] = (ran.stdout, ran.returncode, ran.stderr.decode().splitlines()[-1:])
    return found


@pytest.mark.parametrize("local", ["bubblewrap", "restricted"])
def test_a_program_behaves_as_in_cpython(local, by_cpython):
    with Pool(2, backend=need(local)) as pool:
        verdicts = pool.judge(SCRIPTS.values(), [Case(STDIN)] * 2)
    for name, verdict in zip(SCRIPTS, verdicts, strict=True):
        for case in verdict.cases:
            assert (case.stdout_bytes, case.exit_code, case.stderr.splitlines()[-1:]) == by_cpython[name], (
                name
            )


def test_every_backend_judges_and_no_case_reaches_the_next(backend):
    programs = [DOUBLE, "print(4)", "import time; time.sleep(60)", LEAVER]
    pairs = [("2\n", "4"), ("3\n", "6")]
    with Pool(2, backend=backend) as pool:
        verdicts = pool.judge(programs, [pairs, pairs, pairs[:1], [Case()] * 3], timeout=0.3)
    assert statuses(verdicts) == [["passed"] * 2, ["passed", "wrong_answer"], ["timeout"], ["passed"] * 3]
    assert [verdict.passed for verdict in verdicts] == [True, False, False, True]
    assert all(0 < case.cpu_seconds < 0.3 and 1 < case.peak_memory_mb < 100 for case in verdicts[0].cases)
    cases = verdicts[-1].cases
    assert cases[0].stdout.startswith("False None ['program.py'] [")
    assert len({case.stdout for case in cases}) == 1
    assert len({case.stderr for case in cases}) == 3


def test_each_case_finds_the_shared_files_as_they_were(any_backend, tmp_path):
    (tmp_path / "data").write_text("shared")
    (tmp_path / "heapq.py").write_text("print('ours')")
    with Pool(1, backend=any_backend, files=tmp_path.iterdir()) as pool:
        leaver, importer = pool.judge([LEAVER, "import heapq"], [Case()] * 2)
    assert [case.stdout.split()[-1] for case in leaver.cases] == ["shared"] * 2
    assert [case.stdout for case in importer.cases] == ["ours\n"] * 2


def test_a_cases_own_module_is_imported_whichever_case_came_before(pool):
    cases = [Case(expected="False"), Case(expected="True", files={"heapq.py": "ours = 1"})]
    assert pool.judge(["import heapq; print(hasattr(heapq, 'ours'))"], cases)[0].passed


def test_a_test_passes_only_by_running_to_its_end(pool):
    wrong = "def f(): return 0\n"
    programs = {
        "def f(): return 1": "passed",
        wrong: "wrong_answer",
        wrong + "exit(0)": "error",
        "import sys\ndef f(): sys.exit(0)": "error",
        "import os\ndef f(): os._exit(0)": "error",
        wrong + "import atexit, os; atexit.register(os._exit, 0)": "wrong_answer",
        wrong + "import sys; sys.excepthook = lambda *a: sys.exit(0)": "wrong_answer",
        wrong + "import builtins; builtins.exec = builtins.compile = lambda *a: None": "wrong_answer",
        "import os\ndef f():\n    if os.fork(): os.wait(); os._exit(0)\n    return 1": "error",
        "import os\nif not os.fork(): raise MemoryError\nos.wait()\ndef f(): exit(0)": "error",
        wrong + "if False: \\": "error",
        "assert False": "error",
    }
    verdicts = pool.judge(programs, [Case(test="assert f() == 1")])
    assert [verdict.status for verdict in verdicts] == list(programs.values())
    assert "before the test" in verdicts[2].cases[0].reason


def test_only_trailing_white_space_may_differ(pool):
    same = ["1 2\n3", "1 2 \r\n3\r\n\n \n", b"1 2\t\n3\n"]
    other = ["1 2", "1  2\n3", " 1 2\n3", "1 2\n\n3", "1 2\n3\n4", "1 2 3", ""]
    found = pool.judge(["print('1 2  \\n3\\n')"], [("", each) for each in same + other])
    assert statuses(found) == [["passed"] * len(same) + ["wrong_answer"] * len(other)]
    assert pool.judge(["print(1); exit(1)"], [["", "1"]])[0].status == "error"


def test_large_input_and_output_are_compared_whole(pool):
    text = "".join(f"{n}\n" for n in range(400_000))
    echo = "import sys; sys.stdout.write(sys.stdin.read())"
    (verdict,) = pool.judge([echo], [(text, text), (text, text.replace("200000", "200001"))])
    assert statuses([verdict]) == [["passed", "wrong_answer"]]
    assert verdict.cases[0].stdout == text


def test_the_caller_compares_and_may_stop_early(pool):
    def close(output, expected):
        return abs(float(output) - expected) < 0.01

    programs = ["print(1 / int(input()))", "print('no number')"]
    cases = [("3", 0.333), ("2", 0.7), ("1", 1)]
    assert statuses(pool.judge(programs, cases, compare=close)) == [
        ["passed", "wrong_answer", "passed"],
        ["wrong_answer"] * 3,
    ]
    stopped = pool.judge(programs, cases, compare=close, stop_early=True)
    assert statuses(stopped) == [
        ["passed", "wrong_answer", "skipped"],
        ["wrong_answer", "skipped", "skipped"],
    ]
    assert "ValueError" in stopped[1].cases[0].reason
    with pytest.raises(TypeError):
        pool.judge(programs, cases, compare=lambda output: True)


def test_each_limit_has_its_own_status_and_the_next_case_runs(pool):
    programs = {
        "while True: pass": "timeout",
        "os.read(os.pipe()[0], 1)": "timeout",
        "while True: print(1, flush=True); time.sleep(0.001)": "timeout",
        "os.kill(os.getppid(), 19)": "timeout",  # which stops the process that would tell of its end
        "x = bytearray(400 << 20)": "out_of_memory",
        "x = [0] * 10**15": "out_of_memory",
        "x = [(time.sleep(0.01), bytearray(8 << 20)) for _ in range(50)]": "out_of_memory",  # after its time
        "os.system('sleep 60 & shutdown --help')": "denied",
    }
    sources = [f"import os, time\nif input() == 'bad':\n    {each}" for each in programs]
    verdicts = pool.judge(sources, [Case("bad"), Case("good")], timeout=0.2)
    assert statuses(verdicts) == [[status, "passed"] for status in programs.values()]
    assert verdicts[4].cases[0].peak_memory_mb > 200 > verdicts[4].cases[1].peak_memory_mb
    assert verdicts[3].cases[0].duration < 60
    (flood,) = pool.judge(["for _ in range(40): print('x' * 2**20)"], [Case()])[0].cases
    assert (flood.status, flood.stdout) == ("output_limit", "x" * 1000)


def test_waiting_for_a_processor_is_not_counted(pool):
    core = min(os.sched_getaffinity(0))
    rival = "import time\nend = time.monotonic() + 1\nprint(flush=True)\nwhile time.monotonic() < end: pass"
    program = f"import os; os.sched_setaffinity(0, [{core}]); os.nice(10)\n{BURN.format(0.07)}"
    with subprocess.Popen([sys.executable, "-S", "-c", rival], stdout=subprocess.PIPE) as busy:
        os.sched_setaffinity(busy.pid, [core])
        busy.stdout.readline()
        (case,) = pool.judge([program], [Case()], timeout=0.1)[0].cases
        busy.kill()
    assert case.passed
    assert 0.07 <= case.cpu_seconds <= 0.1 < case.duration


def test_files_go_in_and_come_out_for_python_and_bash(any_backend):
    cases = [Case("a", files={"in/x": "b"}, fetch=["out", "absent"]), Case("c", fetch=["out"])]
    python = (
        "import sys; text = open('in/x').read(); open('out', 'w').write(input() + text); sys.exit('said')"
    )
    bash = "test -f in/x || exit 1; cat - in/x > out; echo said >&2; exit 1"
    with Pool(1, backend=any_backend, policy=Policy(allow=["*"])) as pool:
        for program, language in ((python, "python"), (bash, "bash")):
            first, second = pool.judge([program], cases, language=language)[0].cases
            assert (first.files, first.stderr, first.exit_code) == ({"out": b"ab"}, "said\n", 1)
            assert (second.files, second.status) == ({}, "error")


def test_a_bash_program_is_held_to_the_policy_and_keeps_no_variable(pool):
    scripts = ["echo $x; x=1; seq 5000", "shutdown --help", "sleep 60"]
    expected = "".join(f"\n{n}" for n in range(1, 5001))
    found = pool.judge(scripts, [("", expected)] * 2, language="bash", timeout=0.2, stop_early=True)
    assert [verdict.status for verdict in found] == ["passed", "denied", "timeout"]


def test_no_expected_output_is_sent_and_each_run_is_audited(any_backend, tmp_path):
    sent = []

    def launch(name, spec):
        jail, config = backends.launch(name, spec)
        send = jail.send
        jail.send = lambda data, seconds: (sent.append(data), send(data, seconds))
        return jail, config

    with Pool(1, backend=any_backend, launcher=launch, audit=tmp_path / "log") as pool:
        assert pool.judge([DOUBLE], [("123456", "246912")])[0].passed
    assert b"123456" in b"".join(sent) and b"246912" not in b"".join(sent)
    assert json.loads((tmp_path / "log").read_text())["input"] == DOUBLE


def test_a_case_whose_sandbox_is_lost_runs_again(any_backend):
    boxes = []

    def lose_the_first(approval):
        if len(boxes) == 1:
            kill_supervisor(boxes[0])
        return True

    with Pool(1, backend=any_backend, approve_all=True, approve=lose_the_first) as pool:
        take = pool.take
        pool.take = lambda: (boxes.append(take()), boxes[-1])[1]
        assert pool.judge([DOUBLE], [("1", "2")] * 2)[0].passed
    assert len(boxes) == 2


def test_a_sandbox_that_was_started_for_the_judge_serves_any_other_use():
    uses = [
        lambda box: box.python("1").value == "1",
        lambda box: box.python("import os; os._exit(1)").state == "rolled_back",
        lambda box: box.shell("echo 1").stdout == "1\n",
        lambda box: box.reset() is None,
        lambda box: box.rewind(box.checkpoint()) is None,
        lambda box: box.variables() == {},
    ]
    boxes = []
    with Pool(1, backend=need("bubblewrap")) as pool:

        def take_some(output, expected):
            boxes.extend(pool.take() for _ in range(len(uses) + 2))

        pool.judge([""], [("", "")], compare=take_some)
        for box, use in zip(boxes[2:], uses, strict=True):
            assert not processes.descendants(box.core.connection.channel._jail.pid)
            assert use(box) and box.python("2").observation == "2"


async def test_the_async_form_can_be_cancelled(pool):
    assert (await pool.ajudge([DOUBLE], [("1", "2")]))[0].passed
    judged = threading.Event()
    cases = [("0", ""), ("60", "")]
    program = "import time; time.sleep(int(input()))"
    task = asyncio.create_task(pool.ajudge([program] * 4, cases, compare=lambda *_: judged.set()))
    await asyncio.to_thread(judged.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await asyncio.to_thread(eventually, lambda: all(box.closed for box in list(pool._reserve._taken)))


def test_a_terminal_shows_a_bar_unless_told_not_to(pool, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    pool.judge([""], [Case()], progress=False)
    assert not capsys.readouterr().err
    pool.judge([""], [Case()])
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("programs", "cases", "options", "words"),
    [
        ("print(1)", [("", "1")], {}, "not one string"),
        ([None], [("", "1")], {}, "index 0"),
        ([""], [], {}, "no cases"),
        (["", ""], [[("", "")], []], {}, "index 1"),
        (["", ""], [[("", "")]], {}, "2 programs"),
        ([""], ["assert f()"], {}, r"Case\(test="),
        ([""], [["assert f()", "assert g()"]], {}, "two tests"),
        ([""], ("in", "out"), {}, "pairs"),
        ([""], [{"input": "", "output": ""}], {}, "pairs"),
        ([""], [("", 1)], {}, "compare="),
        ([""], [("", None)], {}, "None"),
        ([""], [Case(test="1")], {"language": "bash"}, "Only a Python"),
        ([""], [Case()], {"language": "c"}, "language"),
        ([""], [Case()], {"timeout": 0}, "timeout"),
    ],
)
def test_a_wrong_argument_is_named(pool, programs, cases, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pool.judge(programs, cases, **options)
