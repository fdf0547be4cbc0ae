"""Each example runs as it stands. The script picks the calls, and answers with what they really returned."""

import datetime
import json
import runpy
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
from listeners import http_server
from scripted import ScriptedServer, call
from wires import Say, WireServer

EXAMPLES = Path(__file__).parent.parent / "examples"


def echo(messages):
    return messages[-1]["content"]


def python(code):
    return call("python", code=code)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path, any_backend):
    def run(name, script, *arguments):
        with ScriptedServer(script) as server:
            for variable, value in {**server.env, "PROVIDER_URL": server.url}.items():
                monkeypatch.setenv(variable, value)
            monkeypatch.setattr(sys, "argv", [name, *arguments])
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert not server.script
        run.requests = server.requests
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    return run


def test_customers_are_sorted(run):
    def sort(messages):
        pairs = messages[-1]["content"].rpartition("first name: ")[2]
        return python(f"[first for first, last in sorted({pairs}, key=lambda pair: pair[::-1])]")

    assert run("sort_customers.py", [sort, echo]) == "['Lang', 'Harrison', 'Elle', 'Geoff', 'Dolly']\n"


def test_a_folder_is_inspected(run):
    Path("资料").mkdir()
    Path("资料/报告.txt").touch()
    assert run("inspect_folder.py", [call("terminal", command="ls 资料"), echo], "资料") == "报告.txt\n"


def test_arithmetic_runs_in_the_sandbox(run):
    out = run("arithmetic.py", [python("300 * 0.25"), echo, python("5 ** 3"), echo])
    assert [line.split()[-1] for line in out.splitlines()] == ["75.0", "125"]


def test_the_model_is_told_the_date(run):
    before = datetime.date.today()
    out = run("today.py", [echo])
    assert str(before) in out or str(datetime.date.today()) in out


def test_two_cities_are_compared(run):
    def subtract(messages):
        return python(" - ".join(each["content"].split()[0] for each in messages if each["role"] == "tool"))

    script = [call("temperature", city="Shanghai"), call("temperature", city="Beijing"), subtract, echo]
    assert run("weather.py", script) == "11.5\n"


class Wikipedia(BaseHTTPRequestHandler):
    def do_GET(self):
        topic = parse_qs(urlsplit(self.path).query)["gsrsearch"][0]
        pages = {"Eiffel Tower": {"query": {"pages": [{"extract": "Its height in metres is 330"}]}}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(pages.get(topic, {})).encode())


def test_a_look_up_feeds_a_calculation(run, monkeypatch):
    def convert(messages):
        return python(f"round({echo(messages).split()[-1]} / 0.3048)")

    with http_server(Wikipedia) as port:
        monkeypatch.setenv("WIKIPEDIA_API", f"http://127.0.0.1:{port}/w/api.php")
        script = [call("wikipedia", topic="?"), call("wikipedia", topic="Eiffel Tower"), convert, echo]
        out = run("wikipedia_lookup.py", script)
    assert out == "1083\n"
    assert echo(run.requests[1]["messages"]) == "No article matches."


def test_the_referee_refuses_an_idiom_that_does_not_follow(run):
    moves = [call("play", idiom=idiom) for idiom in ("大公无私", "意气风发", "发扬光大")]
    assert run("idiom_chain.py", [*moves, "好了"]) == "一心一意 → 意气风发 → 发扬光大\n"


def test_the_chat_remembers_messages_and_variables(run):
    out = run("chat_memory.py", [python("prices = [12, 30, 18]"), "Kept.", python("sum(prices) / 3"), echo])
    assert out.endswith("\n20.0\n")
    assert "Kept." in [message["content"] for message in run.requests[-1]["messages"]]


@pytest.mark.parametrize(("provider", "model"), [("deepseek", "deepseek-flash"), ("dashscope", "qwen-plus")])
def test_each_provider_gets_its_own_model_key_and_options(run, monkeypatch, provider, model):
    monkeypatch.setenv(f"{provider.upper()}_API_KEY", f"sk-{provider}")
    assert run("providers.py", [python("8849 - 1545"), echo], provider) == "7304\n"
    request = run.requests[0]
    assert (request["model"], request["authorization"]) == (model, f"Bearer sk-{provider}")
    assert request.get("enable_search", False) == (provider == "dashscope")


def test_ollama_gets_its_own_model_and_key(monkeypatch, capsys):
    with WireServer([Say(code="8849 - 1545"), lambda request: Say(echo(request["messages"]))]) as server:
        monkeypatch.setenv("PROVIDER_URL", server.url)
        monkeypatch.setenv("OLLAMA_API_KEY", "sk-ollama")
        monkeypatch.setattr(sys, "argv", ["providers.py", "ollama"])
        runpy.run_path(str(EXAMPLES / "providers.py"), run_name="__main__")
    assert capsys.readouterr().out == "7304\n"
    headers = {name.lower(): value for name, value in server.requests[0]["headers"].items()}
    assert (server.requests[0]["model"], headers["authorization"]) == ("qwen3:8b", "Bearer sk-ollama")


def test_a_lasting_chat_goes_on_in_the_next_run(run):
    assert run("lasting_chat.py", [python("prices = [12, 30]"), "Kept."], "Keep 12 and 30.") == "Kept.\n"
    assert run("lasting_chat.py", [python("sum(prices)"), echo], "Add them up.") == "42\n"


def test_a_csv_becomes_a_chart(run):
    code = "import pandas as pd\ntotals = pd.read_csv('sales.csv').groupby('region').revenue.sum()\n"
    out = run("csv_to_chart.py", [python(code + "totals.plot.bar()\ntotals.to_dict()"), echo])
    assert "{'North': 255, 'South': 205, 'West': 145}" in out
    assert Path("sandcell-output/figure-1.png").read_bytes().startswith(b"\x89PNG")


def test_a_pool_runs_a_batch(run):
    assert run("pool.py", []).splitlines()[-2:] == ["ok 5040", "crashed None"]


def test_the_boundary_checks_run_from_a_users_pytest(any_backend, tmp_path):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-k", "network or privileges"]
    run = subprocess.run(
        [*command, EXAMPLES / "test_boundary.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0 and "2 passed" in run.stdout, run.stdout


def test_a_step_is_undone_forked_and_loaded(run):
    assert run("undo.py", []).splitlines() == [
        "after the rewind: (6, ['sales.csv'])",
        "the twin: 1",
        "loaded: 6",
    ]
