import json
from pathlib import Path

import pytest

SOURCE = '''
import functools
from decimal import Decimal
from os import remove

from langchain_core.tools import tool

from rates_beside_it import RATE

print("loading")

@functools.cache
def price(n: int) -> Decimal:
    """With tax."""
    print("pricing")
    return n * Decimal(RATE)

@tool
def shout(text: str) -> str:
    """Shouts."""
    return text.upper()

half = lambda n: n / 2

def _hidden(): pass

class Shape: pass
'''


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.syspath_prepend("")


def test_a_files_own_public_functions_are_offered_and_its_prints_stay_out_of_the_result(sandcell):
    Path("lib").mkdir()
    Path("lib/queue.py").write_text(SOURCE, encoding="utf-8-sig")
    Path("lib/rates_beside_it.py").write_text("RATE = '1.25'")
    code = "import builtins\nprice(2), shout('a'), half(1), {'remove', 'tool', '_hidden', 'Shape'} & {*dir(builtins)}"
    run = sandcell("python", code, "--functions", "lib/queue.py", "--json")
    assert json.loads(run.out)["value"] == "(Decimal('2.50'), 'A', 0.5, set())"
    assert run.err == "loading\npricing\n"


def test_all_chooses_what_is_offered(sandcell):
    Path("some.py").write_text("from textwrap import dedent\ndef other(): pass\n__all__ = ['dedent']")
    run = sandcell("python", "print(dedent('  a')); other()", "--functions", "some.py")
    assert run.out == "a\n" and "NameError" in run.err


@pytest.mark.parametrize(
    ("source", "named"),
    [
        (None, "cannot read"),
        ("x = 1", "defines no function"),
        ("def f(:", "SyntaxError"),
        ("\nimport no_such_module", "line 2: ModuleNotFoundError"),
        ("__all__ = ['gone']", "'gone'"),
    ],
)
def test_a_file_that_cannot_be_used_is_an_error_that_names_the_cause(sandcell, source, named):
    if source:
        Path("bad.py").write_text(source)
    run = sandcell("python", "1", "--functions", "bad.py")
    assert run.status == 125 and named in run.err and "bad.py" in run.err and not run.out
