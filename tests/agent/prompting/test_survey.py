"""What the briefing says of each kind of file, and that its `Load it with` line is right when it is run."""

import ast
import bz2
import gzip
import io
import json
import lzma
import sqlite3
import time
import zipfile
from datetime import date
from pathlib import Path

import pytest

from sandbox import Sandbox
from sandbox.agent.prompting import briefing, surveyor

CASES = [
    json.loads(line)
    for line in (Path(__file__).parents[2] / "cases/tables.jsonl").read_text("utf-8").splitlines()
]
WORKBOOKS = Path(__file__).parents[2] / "cases/workbooks"
# In each, the amounts add up to 1244.5.
LAYOUTS = {
    "plain": "item,amount\na,1234.5\nb,10\n",
    "byte-order mark and CRLF": "\ufeffamount,item\r\n1234.5,a\r\n10,b\r\n",
    "semicolons": "item;amount\na;1234.5\nb;10\n",
    "tabs": "item\tamount\na, b\t1234.5\nc\t10\n",
    "title": "Sales, 2024\n\nitem,amount\na,1234.5\nb,10\n",
    "padded title": "销售报表,,\nExported,today,\n,,\nitem,amount,note\na,1234.5,x\nb,10,y\n",
    "title over one column": "Sales\n\namount\n1234.5\n10\n",
    "separator line": "sep=;\nitem;amount\na;1234.5\nb;10\n",
    "index column": ",amount\n0,1234.5\n1,10\n",
    "totals": "item,amount\na,1234.5\nb,10\n\n合计,1244.5\n",
    "totals in another language": "item,unit,amount\na,kg,1234.5\nb,kg,10\nИтого,,1244.5\n",
    "in a Markdown fence": "```csv\nitem,amount\na,1234.5\nb,10\n```\n",
    "remark": "item,amount\na,1234.5\nb,10\nMade by the till\n",
    "trailing separator": "amount,year\n1234.5,2024,\n10,2025,\n",
    "spaces": "item, amount\na, 1234.5\nb, 10\n",
    "units": "item,amount\n,kg\na,1234.5\nb,10\nTotal,1244.5\n",
    "signature": "item,amount,who\na,1234.5,x\nb,10,y\nChecked by,,Dee\n",
    "empty cells": "item,amount,note\na,1234.5,\nb,10,\n",
}
NUMBERS = {
    "decimal comma": "item;amount\na;1234,5\nb;10\n",
    "points between thousands": "item;amount\na;1.234,50\nb;10,00\n",
    "commas between thousands": 'item,amount\na,"1,234.50"\nb,10\n',
}


@pytest.fixture(scope="module")
def shared_box(any_backend):
    with Sandbox(any_backend) as box:
        box.python("import bz2, csv, gzip, lzma, os, pandas as pd", timeout=120)
        yield box


@pytest.fixture
def brief(shared_box):
    def brief(content, name="t.csv", packages=("pandas",)):
        assert shared_box.python("for name in os.listdir(): os.remove(name)").ok
        shared_box.write_file(name, content)
        return briefing.files(shared_box, list(packages))

    return brief


@pytest.fixture
def value(shared_box):
    def value(told, expression, line=-1):
        load = [each.partition(": ")[2] for each in told.splitlines() if "Load it with: " in each]
        assert load, told
        result = shared_box.python(f"{load[line]}\n{expression}")
        assert result.ok and not result.stderr, f"{told}\n{result.observation}"
        return result.value

    return value


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_line_keeps_every_value(case, brief, value):
    told = brief(case["content"].encode(case.get("encoding", "utf-8")))
    assert value(told, f"bool({case['check']})") == "True", told
    assert case.get("note", "") in told


@pytest.mark.parametrize("layout", LAYOUTS | NUMBERS)
def test_the_suggested_pandas_call_gives_the_right_total(layout, brief, value):
    assert value(brief((LAYOUTS | NUMBERS)[layout]), "len(df), float(df['amount'].sum())") == "(2, 1244.5)"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_suggested_csv_call_gives_the_right_total(layout, brief, value):
    assert value(brief(LAYOUTS[layout], packages=()), "sum(float(row['amount']) for row in rows)") == "1244.5"


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("a;n\nx;1.234\ny;5\n", "1.234 may be a decimal or a thousand"),
        ("a,n\nx,$5\ny,$6\n", "Column 'n' holds text such as '$5'"),
        ("a,n\nx,1\nSubtotal,7\ny,2\n", "subtotals"),
        ("a,n\nx,1\ny,2\nTotaal,3\n", "'Totaal', is the sum of the others"),
        ("x,1\ny,2\n", "looks like data, not a header"),
        ("a,n\nx,1\n\nb,m\ny,2\n", "Another table may start at 'b'"),
        ("day,n\n03/04/2031,1\n", "whether 03/04/2031 has the day or the month first"),
    ],
)
def test_what_no_option_can_settle_is_pointed_out(text, note, brief):
    assert note in brief(text)


def test_a_plain_table_looks_like_the_worked_example(brief):
    assert brief("bird,span\nwren,15\nswift,44\nowl,90\ntit,18\n").splitlines()[1:] == [
        '"t.csv" (41 bytes)',
        *("  > bird,span", "  > wren,15", "  > swift,44", "  > owl,90", "  > ..."),
        "  Load it with: df = pd.read_csv('t.csv')",
    ]


def test_a_row_of_totals_far_below_the_preview_is_found_or_warned_of(brief, value):
    assert "nrows=50000" in brief(b"item,amount\n" + b"paper,1\n" * 50_000 + b"Total,50000\n")
    rows = b"Stock\n\nitem,zip,amount\n" + b"paper,10440,1\n" * 40_000 + b'NA,1,1\n\n"a\nb",1,1\n'
    rows += b"paper,10440,1\n" * 160_000 + b"pen,02118,1\n"
    told = brief(rows + b"Total,,200003\n\nSource: the till\n")
    assert "Judged from a sample" in told
    assert value(told, "len(df), df['zip'].iloc[-1], df['item'][40_000]") == "(200003, '02118', 'NA')"
    assert "'Total' are loaded, but may be totals" in brief(rows + b"Total,,7\n")
    told = brief(b"item,amount\n" + (b"paper" * 50 + b",1\n") * 130_000 + b"Total,130000\n")
    assert value(told, "len(df), int(df['amount'].sum())") == "(130000, 130000)"
    assert "look for a row of totals" in brief(gzip.compress(b"a,b\n" + b"x,1\n" * 600_000), "t.csv.gz")


@pytest.mark.parametrize(("ending", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_table_gets_its_line(ending, module, brief, value):
    content, name = module.compress(LAYOUTS["totals"].encode()), f"t.csv.{ending}"
    assert value(brief(content, name), "float(df['amount'].sum())") == "1244.5"
    assert value(brief(content, name, packages=()), "[row['item'] for row in rows]") == "['a', 'b']"


def test_ordinary_numbers_are_not_taken_for_dates_or_remarks(brief):
    told = brief("salary,sales to date,day\n45000,45001,3\n52000,46000,4\n41000,47000,5\n")
    assert [line for line in told.splitlines()[2:] if ">" not in line] == [
        "  Load it with: df = pd.read_csv('t.csv')"
    ]


def test_a_file_name_stays_text_in_the_suggested_call(brief):
    name = "a'); print('x.csv"
    (statement,) = ast.parse(brief("a,b\n1,2\n", name).rpartition("Load it with: ")[2]).body
    assert statement.value.args[0].value == name


def test_a_very_wide_table_gets_a_short_line_that_alters_nothing(brief, value):
    told = brief(",".join(f"code{n}" for n in range(300)) + "\n" + ",".join(["007"] * 300) + "\n")
    assert len(told) < 1000 and value(told, "df['code299'][0]") == "'007'"


def workbook(fill):
    import openpyxl

    book, data = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)

    def sheet(name, rows):
        page = book.create_sheet(name)
        for row in rows:
            page.append(row)
        return page

    fill(sheet)
    book.save(data)
    return data.getvalue()


def test_every_sheet_of_a_workbook_is_briefed(brief, value):
    def fill(sheet):
        rows = [["Sales 2031"], [], ["shop", "zip", "units"], ["NA", "02118", 10], ["b", "10440", 25]]
        sheet("Sales", [*rows, ["Total", None, 35]]).merge_cells("A1:C1")
        rows = [[None, "area", "day", "cost"], [None, "N", date(2031, 4, 3), 1.234], [None, None, None, 2]]
        sheet("Costs", [[], *rows, [None, "S", None, "=D3*2"]]).merge_cells("B3:B4")
        page = sheet(
            "Plan", [["shop", "Q1", None, "Q2"], [None, "in", "out", "in", "out"], ["a", 1, 2, 3, 4]]
        )
        for cells in "A1:A2", "B1:C1", "D1:E1":
            page.merge_cells(cells)
        sheet("Spare", []).sheet_state = "hidden"

    told = brief(workbook(fill), "b.xlsx")
    assert value(told, "df.values.tolist()", 0) == "[['NA', '02118', 10], ['b', '10440', 25]]"
    assert value(told, "list(df), float(df['cost'].sum())", 1) == "(['area', 'day', 'cost'], 3.234)"
    assert value(told, "int(df['Q2 out'][0])", 2) == "4"
    for said in (
        "B3:B4",
        "no stored value and load as empty, such as D5 (=D3*2)",
        "2031-04-03",
        "(hidden) is empty",
    ):
        assert said in told


def test_a_total_whose_formula_has_no_value_is_no_row_of_data(brief, value):
    rows = [["shop", "units"], ["a", 10], ["b", 25], ["Total", "=SUM(B2:B3)"]]
    assert (
        value(brief(workbook(lambda sheet: sheet("S", rows)), "b.xlsx"), "list(df['shop'])") == "['a', 'b']"
    )


@pytest.mark.parametrize("middle", [[], [["Total", None, 3]]])
def test_gaps_and_subtotals_in_a_sheet_cost_no_row(middle, brief, value):
    rows = [["Title"], ["a", "v", "n"], ["x", "1.10", 1], [], ["y", "1.1", 2], *middle, ["z", "2", 5]]
    told = brief(
        workbook(lambda sheet: sheet("S", [*rows, ["Total", None, 8], [], ["Source: us"]])), "b.xlsx"
    )
    assert value(told, "df.dropna(how='all')['v'].tolist()") == "['1.10', '1.1', '2']"


def test_the_end_of_a_long_sheet_is_seen(brief, value):
    rows = [["shop", "units"], *[["a" * 300, 1]] * 9000, ["Total", "=SUM(B2:B9001)"]]
    small = zipfile.ZipFile(io.BytesIO(workbook(lambda sheet: sheet("S", rows))))
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as padded:
        for name in small.namelist():
            padded.writestr(name, small.read(name).replace(b"</row>", b"</row>" + b" " * 400))
    told = brief(data.getvalue(), "b.xlsx")
    assert "9,000 rows" in told and "sample" in told and value(told, "len(df)") == "9000"


def test_an_old_workbook_is_briefed(brief, value):
    import xlwt

    page = (book := xlwt.Workbook()).add_sheet("Old")
    for number, row in enumerate([["Report"], ["shop", "units"], ["a", 1], ["b", 2], ["Total", 3]]):
        for column, cell in enumerate(row):
            page.write(number, column, cell)
    book.save(data := io.BytesIO())
    assert value(brief(data.getvalue(), "b.xls"), "int(df['units'].sum())") == "3"


# XlsxWriter saved sheets.xlsx, and LibreOffice made the .xls and the .ods of it.
# For each sheet: an expression, its value, and what must be said.
SHEETS = {
    "note": ("list(df)", "['shop', 'units', 'who']", "'All in EUR' is over 'units', 'who'"),
    "groups": ("list(df)", "['shop', 'Q1 in', 'Q1 out', 'Q2 in', 'Q2 out']", ""),
    "signed": ("df['units'].tolist()", "[10, 25, 7]", "from 'Checked by, Dee'"),
    "units": (
        "df['mass'].tolist(), df['day'].dt.day.sum().item()",
        "([1.5, 2.0, 2.0], 4.0)",
        "'mass' in 'kg'",
    ),
    "lone": ("df.shape", "(1, 3)", "looks like data"),
    "wide": ("df['2031-01-01'].tolist()", "['007', '008']", ""),
    "text": (
        "df.iloc[0].tolist()[:2], df['c'].sum().item(), df['d'].tolist(), df['e'][0].split()",
        "(['12.500', '1.'], 35, [1.5, '12.500'], ['x', 'y'])",
        "Kept as text",
    ),
    "odd": ("df['rate'].sum().item()", "3.5", "#DIV/0! in B2"),
}


def strict(content):
    """The same workbook as Strict Open XML, which has other namespaces."""
    source = zipfile.ZipFile(io.BytesIO(content))
    with zipfile.ZipFile(data := io.BytesIO(), "w") as target:
        for name in source.namelist():
            part = source.read(name)
            for old, new in (
                (b"spreadsheetml/2006", b"spreadsheetml"),
                (b"officeDocument/2006", b"officeDocument"),
            ):
                part = part.replace(b"schemas.openxmlformats.org/" + old, b"purl.oclc.org/ooxml/" + new)
            target.writestr(name, part)
    return data.getvalue()


@pytest.fixture
def without_calamine(monkeypatch):
    """The survey meets a python-calamine from before 0.12."""
    old = "import sys, types; sys.modules['python_calamine'] = types.ModuleType('python_calamine')"
    sources = surveyor._sources() | {"__init__": old}
    monkeypatch.setattr(surveyor, "_sources", lambda: sources)


@pytest.mark.parametrize(("ending", "engine"), [("xlsx", "openpyxl"), ("xls", "xlrd")])
def test_another_library_gives_the_same_frames(ending, engine, brief, shared_box, without_calamine):
    told = brief((WORKBOOKS / f"sheets.{ending}").read_bytes(), f"b.{ending}")
    parts = dict(zip(SHEETS, told.split("\n  Sheet ")[1:], strict=True))
    for name, (expression, expected, said) in SHEETS.items():
        load = parts[name].rpartition("Load it with: ")[2]
        found = shared_box.python(f"{load}\n{expression}").value
        if "_x000D_" in found:  # openpyxl keeps it
            assert "Excel's escapes" in parts[name]
        assert found.replace("_x000D_", "") == expected and said in parts[name] and engine in load


def test_a_workbook_that_only_calamine_reads_says_so(brief, without_calamine):
    assert "needs python-calamine 0.12" in brief((WORKBOOKS / "sheets.ods").read_bytes(), "b.ods")


@pytest.mark.parametrize("name", ["sheets.ods", "sheet.xlsb", "sheets.xls"])
def test_pandas_needs_no_engine_named(name, shared_box):
    shared_box.write_file(name, (WORKBOOKS / name).read_bytes())
    assert shared_box.python(f"pd.read_excel({name!r}).empty").observation == "False"


@pytest.mark.parametrize("ending", ["xlsx", "strict.xlsx", "xls", "ods"])
def test_every_format_of_workbook_gives_the_same_frames(ending, brief, value):
    content = (WORKBOOKS / f"sheets.{ending.removeprefix('strict.')}").read_bytes()
    told = brief(strict(content) if "strict" in ending else content, f"b.{ending}")
    parts = dict(zip(SHEETS, told.split("\n  Sheet ")[1:], strict=True))
    for name, (expression, expected, said) in SHEETS.items():
        assert value(parts[name], expression) == expected and said in parts[name], parts[name]
    assert "1 rows are hidden" in parts["signed"]
    assert "shows 02118, which loads as 2118" in parts["odd"] and "45000, may be Excel's date" in parts["odd"]


def test_a_binary_workbook_is_briefed(brief, value):
    told = brief((WORKBOOKS / "sheet.xlsb").read_bytes(), "b.xlsb")
    assert value(told, "df['t'].tolist(), df['d'].dt.year.max().item()") == "(['12.500', '1.'], 2031.0)"


def test_formulas_that_their_writer_left_unsolved_are_pointed_out(brief):
    import xlwt

    told = brief((WORKBOOKS / "zeros.xlsx").read_bytes(), "b.xlsx")
    assert "2 formulas were never worked out and load as 0, such as B2 (=A2*2)" in told
    page = (book := xlwt.Workbook()).add_sheet("Old")
    for number, row in enumerate([["a", "b"], [1, xlwt.Formula("A2*2")], [2, xlwt.Formula("A3*2")]]):
        for column, cell in enumerate(row):
            page.write(number, column, cell)
    book.save(data := io.BytesIO())
    assert "2 formulas have no stored value" in brief(data.getvalue(), "b.xls")


def test_an_odd_cell_in_the_middle_of_a_long_sheet_is_seen(brief, value):
    rows = [["shop", "zip"], *[["a" * 3000, 10440]] * 1000]
    rows[800] = ["b", "02118"]
    told = brief(workbook(lambda sheet: sheet("S", rows)), "b.xlsx")
    assert "sample" in told and value(told, "len(df), df['zip'][799]") == "(1000, '02118')"


@pytest.mark.parametrize(
    ("padding", "said"), [(20, "Left out: the row 'Total'"), (110, "end was not examined")]
)
def test_a_sheet_too_long_to_read_whole_is_shortened(padding, said, brief, value):
    rows = [["shop", "units"], *[["a", 1]] * 1000, ["Total", "=SUM(B2:B1001)"], [], ["Source: us"]]
    small = zipfile.ZipFile(io.BytesIO(workbook(lambda sheet: sheet("S", rows))))
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as padded:
        for name in small.namelist():
            padded.writestr(name, small.read(name).replace(b"</row>", b"</row>" + b" " * padding * 1000))
    told = brief(data.getvalue(), "b.xlsx")
    assert said in told and value(told, "len(df)") == ("1000" if "Total" in said else "1003")


def test_a_workbook_that_would_take_all_memory_costs_only_its_own_lines(shared_box, brief):
    def fill(sheet):
        sheet("S", [["a"], [1]]).cell(1_000_000, 90, "far")

    brief(workbook(fill), "b.xlsx")
    shared_box.write_file("t.csv", "zip\n01\n")
    told = briefing.files(shared_box, ["pandas"])
    assert "too large to look into" in told and "dtype={'zip': 'str'}" in told


def test_memory_that_another_reader_reserved_is_not_held_against_a_workbook(shared_box, brief):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table({"id": [1, None]}), data := io.BytesIO())
    brief(data.getvalue(), "a.parquet")
    shared_box.write_file("b.xlsx", workbook(lambda sheet: sheet("S", [["a"], [1]]).cell(50_000, 9, "far")))
    assert "read_excel('b.xlsx'" in briefing.files(shared_box, ["pandas"])


def test_a_step_is_told_of_formulas_with_no_values(shared_box):
    shared_box.write_file("b.xlsx", (WORKBOOKS / "sheets.xlsx").read_bytes())
    read = "pd.read_excel('b.xlsx', 'odd')['rate'].sum().item()"
    assert shared_box.python(read).observation == "3.5"
    saved = shared_box.python("import openpyxl; openpyxl.load_workbook('b.xlsx').save('b.xlsx')")
    assert saved.ok and "saved 3 formulas with no stored value, such as signed!B5" in saved.observation
    assert shared_box.python(read).observation.count("formulas with no stored value, such as B2") == 1
    appended = shared_box.python(
        "with pd.ExcelWriter('b.xlsx', mode='a') as book: pd.DataFrame([1]).to_excel(book, sheet_name='new')"
    )
    assert "saved 3 formulas" in appended.observation
    streamed = "book = openpyxl.Workbook(write_only=True); book.create_sheet('S').append([1, '=A1']); book.save('d.xlsx')"
    assert "saved 1 formulas with no stored value, such as S!B1" in shared_box.python(streamed).observation
    plain = shared_box.python("pd.DataFrame([1]).to_excel('c.xlsx'); len(pd.read_excel('c.xlsx'))")
    assert plain.ok and not plain.stderr


def test_parquet_has_its_schema_and_keeps_long_ids(brief, value):
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.table({"id": [2**53 + 1, None], "name": ["a", "b"]}), data := io.BytesIO()
    )
    told = brief(data.getvalue(), "t.parquet")
    assert "2 rows: id int64, name string" in told and value(told, "int(df['id'][0])") == str(2**53 + 1)


def test_sqlite_has_its_tables_and_stays_as_it_was(brief, shared_box, tmp_path):
    database = sqlite3.connect(tmp_path / "d")
    database.executescript(
        """PRAGMA journal_mode=WAL; CREATE TABLE "a""b" (id INTEGER, name); INSERT INTO "a""b" VALUES (1, 2);
        CREATE VIEW endless AS WITH RECURSIVE n(x) AS (SELECT 1 UNION SELECT x + 1 FROM n) SELECT x FROM n"""
    )
    database.close()
    told = brief((tmp_path / "d").read_bytes(), "my #1.db")
    assert """Table 'a"b' (id INTEGER, name), 1 rows""" in told and "View 'endless' (x)" in told
    assert list(shared_box.list_files()) == ["my #1.db"]


def test_json_has_its_shape(brief, value):
    told = brief(
        json.dumps({"next": None, "items": [{"id": 1, "tags": ["a"]}, {"id": 2.5}]}, indent=1), "t.json"
    )
    assert "JSON: {next: null, items: [2 of {id: float|int, tags: [1 of str]}]}" in told
    assert "a long list, whose first 1,000 are {a: str}" in brief(
        json.dumps([{"a": "x" * 99}] * 60_000), "t.json"
    )
    assert value(brief('{"zip": "007"}\n', "t.jsonl"), "df['zip'][0]") == "'007'"
    told = brief('{"zip": "007", "sold_at": 1900000000}\n', "t.jsonl")
    assert value(told, "df.values.tolist()") == "[['007', 1900000000]]"
    told = brief('{"zip": "007", "id": 9007199254740993, "sold_at": 1900000000}\n{"zip": "1"}\n', "t.jsonl")
    assert "JSON Lines, 2 lines" in told
    assert value(told, "[str(each) for each in df.iloc[0]]") == "['007', '9007199254740993', '1900000000']"


def test_documents_have_their_size_and_first_words(brief):
    import docx
    from matplotlib.figure import Figure

    (figure := Figure()).text(0.1, 0.5, "Annual report")
    figure.savefig(data := io.BytesIO(), format="pdf")
    assert "> Annual report\n  PDF, 1 pages" in brief(data.getvalue(), "t.pdf")
    (document := docx.Document()).add_paragraph("Fish & chips")
    document.add_table(1, 1)
    document.save(data := io.BytesIO())
    assert "> Fish & chips\n  Word, 3 words and 1 tables" in brief(data.getvalue(), "t.docx")


def pages(*kinds):
    """A PDF whose pages each hold text, a small logo, a picture of a page, several of those, or nothing."""
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    with PdfPages(data := io.BytesIO()) as file:
        for kind in kinds:
            figure = Figure(dpi=10)
            for name, box in ("scan", (0, 0, 1, 1)), ("logo", (0, 0, 0.2, 0.2)):
                if name in kind:
                    figure.add_axes(box).imshow([[0, 1], [1, 0]], aspect="auto").axes.set_axis_off()
            if "text" in kind:
                figure.text(0.1, 0.5, "Annual report")
            file.savefig(figure)
    return data.getvalue()


def test_the_scanned_pages_of_a_pdf_are_named(brief):
    told = brief(pages("text", "", "text and logo", "scan", "scan and text", "text", "scan"), "t.pdf")
    assert "> Annual report" in told and "3 of the pages (4-5, 7) are pictures" in told
    assert "> Annual report" in brief(pages("scan", "scan", "scan", "text"), "t.pdf")
    assert "with no text: it may be a scan" in brief(pages("scan"), "t.pdf")
    assert "scan" not in brief(pages("text", ""), "t.pdf")


def test_a_stamp_hides_no_scan_but_recognised_text_does(brief):
    from PIL import Image
    from pypdf import PdfWriter
    from pypdf.generic import DictionaryObject, NameObject

    Image.new("1", (600, 800), 1).save(scan := io.BytesIO(), "PDF")
    writer = PdfWriter()
    for strings in (
        b"(%b) Tj" % (b"Filed with the court. " * 12),
        b"(a) Tj " * 60,
        b"(A line of words) Tj " * 60,
    ):
        writer.append(io.BytesIO(scan.getvalue()))
        page, font = writer.pages[-1], DictionaryObject({NameObject("/Subtype"): NameObject("/Type1")})
        page["/Resources"][NameObject("/Font")] = DictionaryObject({NameObject("/F"): font})
        content = page.get_contents()
        content.set_data(content.get_data() + b" BT /F 8 Tf %b ET" % strings)
        page.replace_contents(content)
    writer.write(data := io.BytesIO())
    assert "2 of the pages (1-2) are pictures" in brief(data.getvalue(), "t.pdf")


def zipped(name, megabytes):
    with (
        zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file,
        file.open(name, "w") as part,
    ):
        for _ in range(megabytes):
            part.write(b" " * 1_000_000)
    return data.getvalue()


def test_an_archive_is_listed_and_never_unpacked(brief):
    assert "Zip of 1 files, 1,000,000 bytes unpacked: 'a.csv' (1,000,000)." in brief(
        zipped("a.csv", 1), "t.zip"
    )
    huge = zipped("xl/workbook.xml", 120)
    assert "would expand hugely" in brief(huge, "t.zip")
    assert "damaged" in brief(huge, "t.xlsx")


@pytest.mark.parametrize(
    "name", ["t.xlsx", "t.parquet", "t.json", "t.zip", "t.pdf", "t.docx", "t.csv", "t.csv.gz"]
)
def test_a_damaged_file_costs_one_line(name, brief):
    (_, _, line) = brief(b"PK\3\4" + bytes(range(256)) * 9, name).splitlines()
    assert line.startswith("  It may be damaged: ")


def test_a_survey_changes_no_variable_and_no_snippet_can_bend_it(box):
    box.write_file("t.csv", "zip\n01\n")
    box.write_file("csv.py", "raise SystemExit")
    box.python("import json, os; x = 1; os.scandir = json.dumps = None; os.chdir('..')")
    assert "dtype={'zip': 'str'}" in briefing.files(box, ["pandas"])
    assert list(box.variables()) == ["json", "os", "x"]


def test_a_change_that_keeps_the_size_is_seen(any_box):
    told = briefing.Briefing(any_box)
    any_box.write_file("t.csv", "a\n11\n")
    assert "dtype" not in told.files() and told.files() == briefing.files(any_box, told.packages)
    time.sleep(0.02)  # the kernel's clock for files is coarse
    any_box.write_file("t.csv", "a\n01\n")
    assert "dtype" in told.files()


def test_the_names_are_told_even_if_the_survey_is_killed(any_box, monkeypatch):
    any_box.write_file("t.csv", "a\n1\n")
    monkeypatch.setattr(surveyor, "_sources", lambda: {"__init__": "import os; os._exit(1)"})
    assert briefing.files(any_box, []).endswith('"t.csv" (4 bytes)')


def test_a_huge_table_is_briefed_from_a_sample(any_backend, tmp_path):
    with open(tmp_path / "t.csv", "wb") as file:
        file.write(b"zip,n\n" + b"02118,1\n" * 100_000)
        file.truncate(1 << 36)  # sparse: to read it all would take minutes
    with Sandbox(any_backend, mounts=tmp_path / "t.csv") as box:
        assert "dtype={'zip': 'str'}" in briefing.files(box, ["pandas"])
