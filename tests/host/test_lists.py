"""An option that takes a list reads a bare item as one, or refuses it by name."""

import pytest
from langchain_core.tools import tool
from support import need

from sandbox import Policy, PolicyError, Pool, Sandbox
from sandbox.agent import create_sandbox_agent
from sandbox.lists import as_list


@tool
def double(number: int) -> int:
    """Twice the number."""
    return 2 * number


def test_a_bare_item_is_a_list_of_one(tmp_path):
    for item in ("sqlite3", b"raw", tmp_path, len, double):
        assert as_list("option", item) == [item]
    assert as_list("option", iter("ab"), str) == as_list("option", ("a", "b")) == ["a", "b"]


def test_a_sandbox_takes_bare_items(tmp_path):
    (tmp_path / "in.txt").write_text("1")
    options = {"imports": "http", "functions": double, "files": str(tmp_path / "in.txt")}
    with Sandbox(need("restricted"), **options) as box:
        assert box.python("import http.client\ndouble(2)").value == "4"
        assert box.save_files("in.txt", tmp_path / "out") == [tmp_path / "out/in.txt"]


@pytest.mark.parametrize(
    ("make", "option", "value"),
    [
        (Sandbox, "imports", "http, socket"),
        (Sandbox, "imports", None),
        (Sandbox, "imports", b"http"),
        (Sandbox, "packages", {"polars": ">=1"}),
        (Sandbox, "files", [["a.csv"]]),
        (Sandbox, "mounts", 3),
        (Sandbox, "functions", {"f": len}),
        (Pool, "preload", "pandas numpy"),
        (Policy, "allow", "ls"),
        (Policy, "also", "ls"),
        (Policy, "ask", "ls"),
        (create_sandbox_agent, "tools", "search"),
        (create_sandbox_agent, "middleware", "retry"),
    ],
)
def test_what_is_no_such_list_is_refused_by_name(make, option, value):
    with pytest.raises((TypeError, ValueError, PolicyError), match=f"{option}`? (takes|must be a list)"):
        make(**{option: value})
