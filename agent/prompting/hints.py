"""Says why a step on a data frame went wrong, from what the frame really holds.

pandas answers a misspelt value with an empty result, and holds "9 km" to be greater than "10 km".
"""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any

from sandbox import Sandbox, SandboxError
from sandbox.text import printable

_MAX_SHOWN = 2
_HINT_CHARS = 500
_NOTHING = re.compile(
    r"Empty DataFrame|Series\(\[\]|^(?:np\.\w+\()?(?:0|0\.0|nan|\[\s*\]|\{\})\)?$", re.MULTILINE
)
_NUMBER = re.compile(r"(?:np\.\w+\()?(?:-?[\d.]+|nan)\)?")
_ASKS_NAME = re.compile(r"^\W*who\b|\b(?:which|what)(?: is| was)?(?: the)? name\b|谁", re.IGNORECASE)
_ASKS_EXTREME = re.compile(
    r"(?:^\W*(?:which|who)\b|[哪谁]).*?"
    r"(?:(?<!at )(?P<max>most|highest|largest|最[高多大])|(?<!at )(?P<min>least|lowest|fewest|最[低少小]))",
    re.IGNORECASE,
)
_LABELLED_NUMBERS = re.compile(r"\A\S+\n(?:.+\n){2,}Name: .*dtype: (?:int|float)\d+\Z")
_ARITHMETIC = frozenset(["sum", "mean", "median", "max", "min", "idxmax", "idxmin", "nlargest", "nsmallest"])
_RANKING = frozenset(["sort_values", "nlargest", "nsmallest"])
_ORDER = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
Use = tuple[str, str, Any]  # a column, what the code does with it, and the value that it looks for


def after(box: Sandbox, code: str, result: Mapping[str, Any], question: str = "") -> str:
    """Returns hints to add to the result of `code`, which is a Result as a dict. Mostly there are none."""
    if result["state"] != "kept" or not (result["status"] == "ok" or result["exception"]):
        return ""
    try:
        tree = ast.parse(code)
        uses = list(dict.fromkeys(_uses(tree)))
    except (SyntaxError, ValueError, RecursionError):
        return ""
    printed = f"{result['stdout']}\n{result['value'] or ''}".strip()
    mismatch = _mismatch(question, printed, tree) if uses and not result["exception"] else ""
    if not (result["exception"] or _NOTHING.search(printed)):
        uses = [use for use in uses if use[1] in ("arithmetic", "label")]
    elif result["exception"] != "KeyError":
        uses = [use for use in uses if use[1] != "name"]
    try:
        found = box.call_in_session(_explain, uses[:20], result["exception"], question[:500]) if uses else []
    except (OSError, SandboxError):  # the step's own result stands without a hint
        return ""
    lines = dict.fromkeys(filter(None, [*map(str, found if isinstance(found, list) else []), mismatch]))
    return "\n".join(f"[sandcell] {printable(line[:_HINT_CHARS])}" for line in list(lines)[:_MAX_SHOWN])


def _mismatch(question: str, printed: str, tree: ast.Module) -> str:
    """Returns a hint if the output is not the kind of thing that was asked for, such as a name."""
    if _ASKS_NAME.search(question) and _NUMBER.fullmatch(printed):
        return "The question asks for a name, and this is a number. Print the column that holds the names."
    if (asked := _ASKS_EXTREME.search(question[:500])) and _LABELLED_NUMBERS.match(printed):
        match tree.body[-1]:
            case ast.Expr(ast.Call(ast.Name("print"), [shown]) | shown) if ".idx" not in ast.unparse(shown):
                call = ast.Call(ast.Attribute(shown, f"idx{asked.lastgroup}"), [], [])
                return f"The question asks for one name. Use print({ast.unparse(call)})"
    return ""


def _column(node: ast.AST) -> str | None:
    """The name in `frame['name']` or `frame.loc[rows, 'name']`, or the same of `.iloc[0]` and the like."""
    if not isinstance(node, ast.Subscript):
        return None
    key = node.slice.elts[-1] if isinstance(node.slice, ast.Tuple) and node.slice.elts else node.slice
    if isinstance(key, ast.Constant) and isinstance(key.value, str):
        return key.value
    return _column(node.value.value) if isinstance(node.value, ast.Attribute) else None


def _uses(tree: ast.AST) -> Iterator[Use]:
    for node in ast.walk(tree):
        match node:
            case ast.Expr(ast.Call(ast.Name("print"), [shown]) | shown):
                match shown:
                    case ast.Call(
                        ast.Attribute(ast.Subscript(ast.Name()) as of, "idxmax" | "idxmin" as which)
                    ):
                        yield from [(column, "label", which)] if (column := _column(of)) else []
            case ast.Compare(left, [operator], [ast.Constant(str() | int() | float() as value)]):
                if (column := _column(left)) and isinstance(operator, ast.Eq):
                    yield column, "equals", value
                elif column and isinstance(operator, _ORDER) and not isinstance(value, str):
                    yield column, "arithmetic", None
            case ast.Call(
                ast.Attribute(ast.Attribute(of, "str"), "contains"), [ast.Constant(str(value)), *_], options
            ):
                if column := _column(of):
                    is_plain = all(option.arg == "na" for option in options)
                    yield column, "contains" if is_plain else "resembles", value
            case ast.Call(ast.Attribute(of, method), arguments, options):
                given = [*arguments, *(option.value for option in options if option.arg == "by")]
                named = [each.value for each in given if isinstance(each, ast.Constant)]
                if method in _RANKING and named and isinstance(named[-1], str):
                    yield named[-1], "arithmetic", None
                elif method in _ARITHMETIC and (column := _column(of)):
                    yield column, "arithmetic", None
                elif method in ("astype", "to_numeric") and (
                    column := _column(of) or _column([*given, of][0])
                ):
                    yield column, "conversion", None
                elif method == "to_datetime" and given and (column := _column(given[0])):
                    yield column, "dates", None
            case ast.Attribute(of, "dt" | "str" as accessor) if column := _column(of):
                yield column, "dates" if accessor == "dt" else "text", None
            case ast.BinOp(left, ast.Sub() | ast.Div(), right):
                yield from (
                    (column, "arithmetic", None) for side in (left, right) if (column := _column(side))
                )
            case ast.Subscript(ctx=ast.Load()) if column := _column(node):
                yield column, "name", None


def _explain(uses: list[Any], error: str | None, question: str) -> list[str]:
    """Looks in the session's frames for the cause. `error` names the exception that the step raised."""
    import sys

    if not (pandas := sys.modules.get("pandas")):
        return []
    names = vars(sys.modules["__main__"])
    frames = {
        name: each for name, each in names.items() if isinstance(each, pandas.DataFrame) and name[0] != "_"
    }
    by_size = sorted(frames, key=lambda name: -len(frames[name]))

    def some(cells: Any, most: int) -> str:
        values = cells.dropna().drop_duplicates()
        shown = [repr(each[:40] if isinstance(each, str) else each) for each in values[:most].tolist()]
        if len(values) > most:
            shown.append("...")
        return ", ".join(shown)

    def is_found(cells: Any, use: str, value: Any) -> bool:
        if use == "equals":
            return bool((cells == value).any())
        text = cells.dropna().astype(str).str
        is_loose = use == "resembles"
        literally = is_loose and text.contains(value, case=False, regex=False).any()
        return bool(literally or text.contains(value, case=not is_loose).any())

    def elsewhere(name: str, value: object) -> str:
        for column, cells in frames[name].head(5000).items():
            text = cells.dropna().astype(str)
            held = cells.dropna()[text.str.contains(str(value), case=False, regex=False)].drop_duplicates()
            if len(held) == 1:
                return f"Use {name}[{column!r}] == {held.tolist()[0]!r}"
            if len(held) and isinstance(value, str) and not pandas.api.types.is_numeric_dtype(cells):
                return f"Use {name}[{column!r}].str.contains({value!r}, case=False, na=False, regex=False)"
        return ""

    def not_numbers(written: str, cells: Any, use: str) -> list[str]:
        def mostly(pattern: str) -> bool:
            return bool(cells.dropna().head(200).str.match(pattern).mean() > 0.5)

        holds = f"{written} holds text such as {some(cells, 3)}"
        is_sortable = mostly(r"\d{4}-\d\d-\d\d|\d\d:\d\d")
        months = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
        if is_sortable and not error:
            return []
        if use == "dates" or mostly(rf"(?i)(?:\d+\W)?(?:{months})\w*\W+\d|\d+[-/.]\d+[-/.]\d+$"):
            return [
                f"{holds}. For dates: {written} = pd.to_datetime({written}, format='mixed', errors='coerce')"
            ]
        if mostly(r"\W{0,2}\d[\d,.]*(?:\D*$|\s*\()"):  # one number, and a unit or a remark
            number = r".str.replace(',', '').str.extract(r'(-?\d+\.?\d*)')[0].astype(float)"
            return [f"{holds}, not numbers. To take the number of each: {written} = {written}{number}"]
        return [f"{holds}, not numbers."] if mostly(r"\W{0,2}\d") else []

    lines: list[str] = []
    for column, use, value in uses:
        name = next((name for name in by_size if column in frames[name].columns), None)
        if name is None:
            if use == "name" and frames:
                real = some(frames[by_size[0]].columns.to_series(), 30)
                lines.append(f"Replace {column!r} with one of the columns of {by_size[0]}: {real}.")
            continue
        cells = frames[name][column]
        written = f"{name}[{column!r}]"
        if cells.ndim > 1:
            continue
        is_text = pandas.api.types.infer_dtype(cells) == "string"
        if cells.empty:
            lines.append(f"{name} has no rows now. Load it again, and give a filter's result a new name.")
        elif use in ("equals", "contains", "resembles"):
            if not is_found(cells, use, value):
                remedy = elsewhere(name, value) if len(str(value)) > 2 else ""
                lines.append(
                    f"No row has {value!r} in {written}. {remedy or f'Its values: {some(cells, 12)}'}"
                )
            elif error == "IndexError" and use == "equals" and (cells == value).sum() == 1:
                row = f"{name}.index[{written} == {value!r}][0]"
                lines.append(f"Only one row has {value!r}. Below it is {name}.loc[{row} + 1, {column!r}]")
        elif use == "label" and not error and cells.index.name is None and cells.index.dtype.kind == "i":
            others = [each for each in frames[name].columns if each != column]
            asked = [each for each in others if str(each).lower() in question.lower()]
            texts = [each for each in others if not pandas.api.types.is_numeric_dtype(frames[name][each])]
            for wanted in [*asked, *texts][:1]:
                lines.append(
                    f"That is a row's number. Use print({name}.loc[{written}.{value}(), {wanted!r}])"
                )
        elif use == "text" and error and pandas.api.types.is_numeric_dtype(cells):
            lines.append(f"{written} holds numbers such as {some(cells, 3)}, so it has no .str.")
        elif is_text and (use == "arithmetic" or (error and use in ("conversion", "dates"))):
            lines += not_numbers(written, cells, use)
    return lines
