"""The model sees true values, and what a notebook would show becomes a file."""

import pytest
from support import missing

from sandbox import Limits, Sandbox
from sandbox.guest.supervisor.redrawing import RedrawnLines


@pytest.fixture(scope="module")
def shared_box(any_backend):
    with Sandbox(any_backend) as box:
        assert box.python("import numpy as np, pandas as pd, polars as pl", timeout=120).ok
        yield box


@pytest.mark.parametrize("library", ["pd", "pl"])
@pytest.mark.parametrize("form", ["{}", "print({})", "{}['n']"])
def test_a_table_shows_every_digit(library, form, shared_box):
    shown = shared_box.python(
        form.format(f"{library}.DataFrame({{'n': [123456789012.34, 1e-9, 0.1 + 0.2]}})")
    )
    assert "123456789012.34" in shown.observation and "0.30000000000000004" in shown.observation
    assert "1e-09" in shown.observation or "0.000000001" in shown.observation
    assert not shown.files


@pytest.mark.parametrize("library", ["pd", "pl"])
def test_a_table_shows_whole_cells_and_all_columns_and_says_what_it_leaves_out(library, shared_box):
    shown = shared_box.python(
        f"{library}.DataFrame({{'a': ['x' * 900 + 'end', *map(str, range(100, 140))]}})"
    )
    assert "x" * 900 + "end" in shown.observation and not shown.cuts
    assert all(str(number) in shown.observation for number in range(100, 140))
    wide = shared_box.python(f"{library}.DataFrame({{f'c{{n}}x': [n] for n in range(40)}})").observation
    assert all(f"c{n}x" in wide for n in range(40))
    long = shared_box.python(f"{library}.DataFrame({{'a': [0] * 777}})").observation
    assert "777 rows" in long or "(777, 1)" in long


def test_arrays_show_every_digit_and_a_snippets_own_precision_wins(shared_box):
    assert "1.2345678901234e+11" in shared_box.python("np.array([123456789012.34])").value
    code = "with pd.option_context('display.precision', 2): print(pd.Series([1 / 3]))"
    assert "0.33\n" in shared_box.python(code).stdout


def test_a_long_integer_is_shown_and_a_gap_is_told(box):
    assert box.python("10 ** 5000").value == "1" + "0" * 5000
    assert "characters left out" in box.python("print(10 ** 30_000)").observation


RICH = "class Rich:\n    def _repr_{}_(self): return {!r}\n"


def test_what_a_notebook_would_show_becomes_a_file(box):
    box.python(
        "from PIL import Image; import pandas as pd; from matplotlib.figure import Figure", timeout=120
    )
    for code, name, start in [
        ("Image.new('RGB', (2, 2)).show()", "figure-1.png", b"\x89PNG"),
        ("Image.new('RGB', (2, 2))", "figure-2.png", b"\x89PNG"),
        ("display(Figure())", "figure-3.png", b"\x89PNG"),
        (RICH.format("png", ("iVBORw==", {})) + "Rich()", "figure-4.png", b"\x89PNG"),
        (
            RICH.format("html", "<b>é</b>") + "Rich()",
            "output-1.html",
            b'<!DOCTYPE html><meta charset="utf-8">',
        ),
        ("display(pd.DataFrame({'a': [1]}))", "output-2.html", b"<!DOCTYPE"),
    ]:
        result = box.python(code)
        assert result.files == [name] and box.read_file(name).startswith(start), result.observation
    assert result.stdout == "   a\n0  1\n"
    assert box.python("display('a', [1])").stdout == "a\n[1]\n"
    assert not box.python("Rich").files


def test_a_rich_form_that_fails_does_not_fail_the_snippet(any_box):
    result = any_box.python("class Odd:\n    def _repr_html_(self): 1 / 0\nOdd()")
    assert result.ok and "could not be saved" in result.stderr and "Odd object" in result.value


def test_a_figure_is_saved_once_and_plotlys_needs_no_network(any_backend):
    with Sandbox(any_backend, imports=["plotly"]) as box:
        assert box.python("import matplotlib.pyplot as plt; plt.plot([1]); plt.gcf()").files == [
            "figure-1.png"
        ]
        assert box.python("import plotly.graph_objects as go; go.Figure().show()").files == ["output-1.html"]
        assert box.list_files()["output-1.html"] > 1_000_000


def test_labels_in_many_scripts_have_their_glyphs(box):
    code = """
import io, logging, warnings, matplotlib.pyplot as plt
warnings.simplefilter('error')
def drawn(label):
    figure = plt.figure(figsize=(2, 1)); figure.text(0, 0.5, label)
    figure.savefig(data := io.BytesIO(), format='raw'); plt.close()
    return data.getvalue()
pairs = ['销量', 'かな', '한글', 'ไท', 'हन']
[drawn(a + end) != drawn(b + end) for a, b in pairs for end in ('', ' $x^2$')]
"""
    result = box.python(code, timeout=120)
    shown = "warnings.resetwarnings(); plt.close('all'); plt.title(''.join(pairs)); plt.show()"
    if box.backend != "docker" and not result.ok and "font is installed" in box.python(shown).stderr:
        missing("needs fonts-wqy-microhei, fonts-tlwg-loma-otf and fonts-lohit-deva")
    assert result.value == str([True] * 10) and not result.stderr, result.observation


def test_a_progress_bar_is_folded_and_hides_nothing_around_it(backend):
    code = """
import sys
print('before')
for bar in range(2):
    for n in range(3001): print(f'\\r{n}/3000', end='')
    print(f'\\nresult {bar}')
for n in range(3): sys.stderr.write(f'\\rstep {n}')
"""
    with Sandbox(backend, limits=Limits(output_chars=500)) as box:
        result = box.python(code)
        assert result.observation.startswith(
            "before\n3000/3000\nresult 0\n3000/3000\nresult 1\nstep 2\n[sandcell]"
        )
        assert (
            result.stdout.startswith("before\n\r0/3000\r1/3000")
            and result.stderr == "\rstep 0\rstep 1\rstep 2"
        )
        assert box.shell(r"printf '1%%\r50%%\r100%%\r\n'").observation.startswith("100%\n")
        assert box.python(r"print('a\r\nb\r\nc', end='\r\n')").observation == "a\nb\nc"


@pytest.mark.parametrize(
    "text",
    ["abcdef\rXY\n", "a\r\nb\rc\n\nd", "long line\r\x1b[Kok\nx\x1b[2K\ry", "out 1\nin 1\x1b[A\rout 2\n\rin 2\n", "a\nb\n" * 20 + "d\re"],
)  # fmt: skip
@pytest.mark.parametrize("size", [1, 3, 70])
def test_folding_agrees_with_a_terminal(text, size):
    import pyte

    pyte.Stream(terminal := pyte.Screen(40, 50)).feed(text.replace("\n", "\r\n"))
    screen = RedrawnLines((kept := []).append, 40)
    for start in range(0, len(text), size):
        screen.write(text[start : start + size])
    screen.finish()
    assert "".join(kept).rstrip() == "\n".join(map(str.rstrip, terminal.display)).rstrip()
