"""The same result as CPython, on every backend."""

import json
import subprocess
import sys

import pytest
from support import CASES, need

from sandbox import Sandbox
from sandbox.backends import NAMES

SAMPLES = [json.loads(line) for line in (CASES / "python.jsonl").read_text("utf-8").splitlines()]
FORKING = "__import__('multiprocessing').set_start_method('fork')\n"  # as in a sandbox, but not in 3.14
# Each is compared with what a plain interpreter prints for it.
SCRIPTS = {
    "chained_unpacking": "calls = []\ndef f():\n    calls.append(1)\n    return 1, 2\na, b = c = f()\nprint(a, b, c, calls)",
    "attribute_augassign": "class C:\n    __n = 1\n    def up(self):\n        self.__n += 2\n        return self.__n\nprint(C().up(), vars(C).get('_C__n'))",
    "metaclass": "import abc\nclass A(metaclass=abc.ABCMeta):\n    def __init_subclass__(cls, tag): cls.tag = tag\nclass B(A, tag=3): ...\nprint(B.tag, type(B).__name__, B.__mro__[1].__name__)",
    "pickle": "import pickle, copy\nclass P:\n    def __init__(s): s.v = [1]\n    def m(s): return 2\nprint(pickle.loads(pickle.dumps(P())).v, copy.deepcopy(P()).__dict__, pickle.loads(pickle.dumps(P().m))())",
    "missing_attribute": "print(hasattr(1, 'x'), getattr(1, 'x', 5))\ntry:\n    getattr(1, 'x')\nexcept AttributeError as e:\n    print(e)",
    "strptime": "import datetime, time\nprint(datetime.datetime.strptime('2024-02-29', '%Y-%m-%d'), time.strptime('3', '%d').tm_mday, datetime.date(2020, 1, 2).strftime('%b'))",
    "eval_and_exec": "def f(a):\n    return eval(' a + 1')\nspace = {}\nexec('z = [i for i in range(3)]', space)\nexec('w = 4')\nprint(f(1), space['z'], w, eval(compile('2*3', 's', 'eval')), 'w' in globals())",
    "star_import": "from math import *\nfrom os import path\nimport os.path, xml.etree.ElementTree as E\nfrom urllib import parse\nprint(floor(pi), path.basename('a/b'), E.fromstring('<a>1</a>').text, parse.quote('a b'))",
    "format_fields": "print('{0.real} {1[k]} {x!r:>4}'.format(3, {'k': 1}, x='a'), str.format('{}', 1), '{a}'.format_map({'a': 2}))",
    "match_class": "from dataclasses import dataclass\n@dataclass(frozen=True)\nclass P:\n    x: int\n    y: int\nmatch P(1, 2):\n    case P(1, y=b) | P(b, 1) if b:\n        print(b)",
    "enum_and_typing": "import enum, typing\nclass C(enum.Enum):\n    A = enum.auto()\nclass N(typing.NamedTuple):\n    a: 'int' = 1\nprint(C.A, C['A'].value, N()._replace(a=2), typing.get_type_hints(N))",
    "redirect": "import contextlib, io, sys\nwith contextlib.redirect_stdout(io.StringIO()) as s:\n    print('in')\nsys.stdout.write(s.getvalue().upper())\nprint('a', 'b', sep='-', end='!')",
    "async_generator": "import asyncio, contextlib\nasync def g():\n    yield 1\nasync def main():\n    async with contextlib.AsyncExitStack():\n        return [x async for x in g()], await asyncio.to_thread(abs, -1)\nprint(asyncio.run(main()))",
    "threads": "from concurrent.futures import ThreadPoolExecutor\nwith ThreadPoolExecutor(4) as p:\n    print(list(p.map(lambda n: n * n, range(6))))",
    "process_pool": "import multiprocessing as m\nfrom concurrent.futures import ProcessPoolExecutor\ndef sq(n): return n * n\nwith m.Pool(2) as p: print(p.map(sq, range(5)))\nwith ProcessPoolExecutor(2) as p: print(list(p.map(sq, range(3))))",
    "shared_value": "import multiprocessing as m\nv, q = m.Value('i', 0), m.Queue()\ndef up():\n    for _ in range(200):\n        with v.get_lock(): v.value += 1\n    q.put('done')\nps = [m.Process(target=up) for _ in range(3)]\n[p.start() for p in ps]; [p.join() for p in ps]\nprint(v.value, q.get())",
    "wait_for_any": "import os\nif not os.fork(): os._exit(7)\nprint(os.waitstatus_to_exitcode(os.wait()[1]))\ntry:\n    os.wait()\nexcept ChildProcessError:\n    print('none left')",
    "modes_and_times": "import os, shutil, pathlib, tempfile\npathlib.Path('m').write_text('abc'); os.chmod('m', 0o640); os.utime('m', (5, 6)); shutil.copy2('m', 'n'); os.truncate('m', 1); pathlib.Path('m').touch()\nwith tempfile.TemporaryDirectory() as d: shutil.move('m', d); print(os.listdir(d))\nprint(oct(os.stat('n').st_mode), os.stat('n').st_mtime)",
    "archives": "import zipfile, tarfile, gzip, sqlite3, mimetypes\nwith zipfile.ZipFile('z.zip', 'w') as z: z.writestr('d/a', 'hi')\nzipfile.ZipFile('z.zip').extractall('o')\nwith tarfile.open('t.tgz', 'w:gz') as t: t.add('o')\nd = sqlite3.connect('f.db'); d.execute('create table t(a)'); d.commit()\nprint(tarfile.open('t.tgz').getnames(), mimetypes.guess_type('a.png'))",
    "time_zones": "import datetime as d, zoneinfo\nprint(d.datetime(2024, 1, 1, tzinfo=d.UTC).astimezone(zoneinfo.ZoneInfo('Asia/Shanghai')))",
    "alarm": "import signal, time\ndef h(*a): raise TimeoutError\nsignal.signal(signal.SIGALRM, h); signal.setitimer(signal.ITIMER_REAL, 0.01)\ntry: time.sleep(5)\nexcept TimeoutError: print('rang')",
    "recursion": "def f(n): return n and 1 + f(n - 1)\nprint(f(900))\ntry: f(10**6)\nexcept RecursionError: print('deep')",
    "patched_builtins": "import builtins\nfrom unittest import mock\nwith mock.patch('builtins.input', return_value='3'), mock.patch('builtins.print') as p: print(input())\nbuiltins.extra = 1\nprint(p.call_args, extra, 'len' in dir(__builtins__), eval.__name__, getattr.__name__)\ndel builtins.extra\ntry: extra\nexcept NameError: print('gone')",
    "dunders_that_call_super": "import copy\nclass L:\n    def __getattribute__(s, n):\n        print(n)\n        return super().__getattribute__(n)\n    x = 1\nclass R:\n    def __reduce_ex__(s, p): return super().__reduce_ex__(p)\nprint(L().x, type(copy.copy(R())))",
    "own_modules": "import sys, tempfile, types\nsys.modules['made'] = types.ModuleType('made')\nsys.path.append(d := tempfile.mkdtemp())\nopen(d + '/far.py', 'w').write('v = 2')\nimport made, far, getopt\nfrom http import HTTPStatus\nprint(made.__name__, far.v, HTTPStatus(404).phrase)",
    "wait_by_keyword": "import os\nif not (p := os.fork()): os._exit(0)\nprint(os.wait4(pid=p, options=0)[1])",
    "long_expression": "print(" + " + ".join(map(str, range(900))) + ")",
    "encodings": "print('销量'.encode('gbk').decode('gb18030'), 'é'.encode('idna'), '\\N{SNOWMAN}')",
}  # fmt: skip


@pytest.fixture(scope="module", params=NAMES)
def shared(request):
    with Sandbox(need(request.param)) as box:
        yield box


@pytest.fixture
def box(shared):
    shared.reset()
    return shared


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["id"])
def test_a_sample_prints_what_cpython_prints(box, sample):
    result = box.python(sample["code"])
    assert (result.status, result.stdout, result.stderr) == ("ok", sample["stdout"], "")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_prints_what_cpython_prints(box, name, tmp_path):
    plain = subprocess.run(
        [sys.executable, "-c", FORKING + SCRIPTS[name]], cwd=tmp_path, capture_output=True, check=True
    )
    result = box.python(SCRIPTS[name])
    assert (result.status, result.stdout) == ("ok", plain.stdout.decode()), result.observation


def test_the_last_expression_is_evaluated_once(box):
    box.python("calls = []\ndef f():\n    calls.append(1)\n    return 'v'")
    assert box.python("print('a')\nf()").observation == "a\n'v'"
    assert box.python("calls, _").value == "([1], 'v')"
    assert box.python("None").value is None


def test_a_syntax_error_runs_nothing(box):
    result = box.python("x = 1\nreturn 3")
    assert result.status == "error" and "SyntaxError" in result.error
    assert "NameError" in box.python("x").error


def test_top_level_await_keeps_one_loop(box):
    box.python(
        "import asyncio\nq = asyncio.Queue()\nt = asyncio.create_task(q.get())\nawait asyncio.sleep(0)"
    )
    assert box.python("await q.put(5)\nawait t").value == "5"
    assert box.python("asyncio.run(asyncio.sleep(0, 6))").value == "6"


def test_settings_made_beside_an_await_last(box):
    box.python("import asyncio, decimal\nawait asyncio.sleep(0)\ndecimal.setcontext(decimal.Context(3))")
    assert box.python("decimal.Decimal(1) / 3").value == "Decimal('0.333')"


def test_a_module_written_to_the_workspace_is_imported_and_reloaded(box):
    assert box.python("open('mine.py', 'w').write('n = 1')\nimport mine\nmine.n").value == "1"
    assert (
        box.python("open('mine.py', 'w').write('n = 2')\nimport importlib\nimportlib.reload(mine).n").value
        == "2"
    )
    box.write_file("pack/__init__.py", b"from .inner import n")
    box.write_file("pack/inner.py", b"n = 3")
    assert box.python("import pack\npack.n").value == "3"


def test_a_users_file_named_like_a_module_does_not_break_tracebacks(backend):
    with Sandbox(backend) as box:
        for name in ("traceback", "textwrap", "unicodedata"):
            box.write_file(f"{name}.py", b"raise SystemError")
        assert box.python("'销', 1 / 0").error.endswith("ZeroDivisionError: division by zero")


def test_input_meets_the_end_at_once_with_a_hint(box):
    result = box.python("input('name? ')")
    assert "EOFError" in result.error and "Put the value in the code" in result.observation


@pytest.mark.parametrize(
    ("call", "status", "code"),
    [("sys.exit()", "ok", 0), ("exit(3)", "error", 3), ("sys.exit('no')", "error", 1)],
)
def test_exit_ends_the_snippet_and_not_the_session(box, call, status, code):
    result = box.python(f"import sys\nx = 1\n{call}\nx = 2")
    assert (result.status, result.exit_code, result.state) == (status, code, "kept")
    assert box.python("x").value == "1"


def test_a_closed_stdout_is_open_again_in_the_next_call(box):
    box.python("import os, sys\nsys.stdout.close()\nos.close(1)")
    assert box.python("print('back')").stdout == "back\n"


def test_a_snippet_that_patches_or_clears_things_keeps_its_session(box):
    box.python(
        "import json, resource\njson.dumps = None\nresource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))"
    )
    assert box.python("globals().clear()\nx = 1").ok
    assert box.python("x").observation == "1"
    assert box.python("import ctypes").ok == (box.backend != "restricted")


@pytest.mark.parametrize("harm", ["sys.setrecursionlimit(30)", "builtins.eval = builtins.compile = None"])
def test_a_snippet_cannot_spoil_the_running_of_later_ones(box, harm):
    assert box.python(f"import builtins, sys\n{harm}").ok
    box.shell("sleep 0.05")  # the interpreter also works while it waits
    assert box.python("[[abs(-n) for n in (1, 2)]]").observation == "[[1, 2]]"
    assert box.python("1 / 0").error.endswith("division by zero")


def test_running_out_of_open_files_is_an_ordinary_error(box):
    result = box.python("held = []\nfor _ in range(5000): held.append(open('f', 'w'))")
    assert (result.status, result.state) == ("error", "kept") and "Too many open files" in result.error
    assert box.python("held.clear()\nopen('f').read()").value == "''"


def test_prints_that_go_astray_are_not_called_nothing(box):
    box.python("import io, sys\nsys.stdout = io.StringIO()\n1 / 0")
    assert "sys.stdout = sys.__stdout__" in box.python("print(1)").observation
    assert box.python("sys.stdout = sys.__stdout__\nprint(2)").observation == "2"


def test_a_forked_child_that_runs_to_the_end_does_not_answer(box):
    assert box.python("import os\npid = os.fork()\npid and os.waitpid(pid, 0)[1]").value == "0"
    assert box.python("pid > 0").value == "True"


def test_a_pipe_closed_in_a_later_call_is_closed_for_its_reader(box):
    box.python("import subprocess as s\np = s.Popen(['cat'], stdin=s.PIPE, stdout=s.PIPE)")
    assert box.python("p.communicate(b'hi')[0]", timeout=10).value == "b'hi'"


def test_threads_and_pools_last_between_calls(box):
    box.python("import multiprocessing\npool = multiprocessing.Pool(2)")
    assert box.python("1 / 0").status == "error"
    assert box.python("pool.map(abs, [-1, -2])").value == "[1, 2]"


def test_a_manager_works_or_is_refused_by_name(box):
    result = box.python("import multiprocessing\nwith multiprocessing.Manager() as m: print(m.list([1]))")
    if box.backend == "restricted":
        assert result.status == "denied" and "Manager" in result.error and "Queue" in result.error
    else:
        assert result.stdout == "[1]\n"


def test_the_data_libraries_work_together(box):
    code = """
import numpy as np, pandas as pd
frame = pd.DataFrame({'城市': ['a', 'b', 'a'], 'n': np.linalg.inv(np.eye(3)).sum(0) * [1, 2, 3]})
frame.to_excel('t.xlsx', index=False)
floor = 1
pd.read_excel('t.xlsx').query('n > @floor').groupby('城市').n.sum().to_dict()"""
    assert box.python(code).value == "{'a': 3, 'b': 2}"


def test_reset_drops_variables_and_keeps_files(box):
    box.python("x = 1\nopen('kept', 'w').write('k')")
    box.reset()
    assert "NameError" in box.python("x").error
    assert box.read_file("kept") == b"k"


@pytest.mark.parametrize("name", ["bubblewrap", "restricted"])
def test_joblib_works_and_prints_nothing_of_its_own(name):
    code = "from joblib import Parallel, delayed\nParallel(2)(delayed(abs)(-n) for n in range(3))"
    with Sandbox(need(name)) as box:
        assert box.python(code, timeout=120).observation == "[0, 1, 2]"
        assert (
            box.python("import time; time.sleep(0.5); Parallel(-1)([delayed(abs)(-1)])").observation == "[1]"
        )
