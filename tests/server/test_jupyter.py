"""Jupyter's kernel API, message by message, on a real server."""

import base64
import contextlib
import json
import socket

import pytest
from kernels import Answer, Channels, api
from serving import Served
from support import eventually
from websockets.exceptions import ConnectionClosed, InvalidStatus

from sandbox.server.jupyter import magics

WAIT = "import time; print('go'); time.sleep(50)"


@contextlib.contextmanager
def new_kernel(server, session_id=""):
    started = api(server, "POST")
    assert started.status_code == 201, started.text
    try:
        with Channels(server, started.json()["id"], session_id) as channels:
            yield channels
    finally:
        api(server, "DELETE", f"/{started.json()['id']}")


@pytest.fixture
def kernel(server):
    with new_kernel(server, "first") as channels:
        yield channels


@pytest.fixture(scope="module")
def tight(any_backend, tmp_path_factory):
    flags = "--timeout 2 --output-chars 200 --waiting-calls 3 --token-sessions 2 --request-mb 1"
    with Served(
        "--backend", any_backend, "--store", tmp_path_factory.mktemp("store"), *flags.split()
    ) as server:
        yield server


def test_a_cell_gives_its_streams_value_and_count(kernel):
    answer = kernel.run("import sys; x = 6; print('北京\\r'); print('bad', file=sys.stderr); x * 7")
    assert answer.kinds == [
        "busy",
        "execute_input",
        "stream",
        "stream",
        "execute_result",
        "execute_reply",
        "idle",
    ]
    assert (answer.text(), answer.text("stderr"), answer.value) == ("北京\r\n", "bad\n", "42")
    assert answer.reply == {"status": "ok", "execution_count": 1, "user_expressions": {}, "payload": []}

    silent = kernel.run("x += 1; print(x); x", silent=True, user_expressions={"a": "x", "b": "y"})
    assert silent.kinds == ["busy", "execute_reply", "idle"]
    assert silent.reply["user_expressions"]["a"]["data"] == {"text/plain": "7"}
    assert silent.reply["user_expressions"]["b"]["ename"] == "NameError"
    assert kernel.run("x", store_history=False).reply["execution_count"] == 1
    assert kernel.run("x").all("execute_result")[0]["execution_count"] == 2
    assert "execute_result" not in kernel.run("x;").kinds


@pytest.mark.parametrize(
    ("code", "name", "value"),
    [
        ("1 / 0", "ZeroDivisionError", "division by zero"),
        ("raise ValueError('a\\nValueError: b')", "ValueError", "a\nValueError: b"),
        ("raise KeyError", "KeyError", ""),
        ("exit(3)", "SystemExit", "Exit status 3."),
        ("%%bash\nexit 4", "CalledProcessError", "Exit status 4."),
        (None, "ValueError", "code must be text, and user_expressions an object."),
    ],
)
def test_an_error_has_its_name_value_and_traceback(kernel, code, name, value):
    answer = kernel.run(code)
    (error,) = answer.all("error")
    assert (error["ename"], error["evalue"]) == (name, value) and name in "".join(error["traceback"])
    assert answer.reply.items() >= {"status": "error", **error}.items()


def test_cells_run_in_order_and_an_error_aborts_those_that_wait(kernel):
    kernel.run("ran = []")
    sent = [kernel.start(f"ran.append({n})") for n in range(20)]
    sent += [kernel.start("1 / 0", stop_on_error=False), kernel.start("ran.append('on')")]
    sent += [kernel.start("import time; time.sleep(0.3); 1 / 0"), kernel.start("ran.append('never')")]
    statuses = [kernel.until(name).reply["status"] for name in sent]
    assert statuses == ["ok"] * 20 + ["error", "ok", "error", "aborted"]
    assert kernel.until(sent[-1]).reply == {"status": "aborted"}
    assert kernel.run("ran").value == repr([*range(20), "on"])


@pytest.mark.parametrize("way", ["rest", "message"])
def test_output_is_live_and_an_interrupt_keeps_the_variables(server, kernel, way):
    kernel.until(running := kernel.start(f"x = 1; {WAIT}"), "stream")
    assert api(server, "GET", f"/{kernel.id}").json()["execution_state"] == "busy"
    assert kernel.ask("kernel_info", channel="control")["status"] == "ok"
    if way == "rest":
        assert api(server, "POST", f"/{kernel.id}/interrupt").status_code == 204
    else:
        assert kernel.ask("interrupt", channel="control") == {"status": "ok"}
    assert kernel.until(running).reply["ename"] == "KeyboardInterrupt"
    assert kernel.run("x").value == "1"


def test_a_restart_drops_the_variables_and_keeps_the_files(server, kernel):
    kernel.until(running := kernel.start(f"x = open('a', 'w').write('1'); {WAIT}"), "stream")
    assert api(server, "POST", f"/{kernel.id}/restart").json()["id"] == kernel.id
    assert kernel.until(running).reply["status"] == "error"
    answer = kernel.run("'x' in globals(), open('a').read()")
    assert (answer.value, answer.reply["execution_count"]) == ("(False, '1')", 1)
    assert kernel.ask("shutdown", channel="control", restart=True)["restart"] is True
    assert kernel.run("1").reply["execution_count"] == 1


@pytest.mark.parametrize("way", ["rest", "message"])
def test_other_clients_hear_of_a_restart_as_from_jupyter_server(server, kernel, way):
    with Channels(server, kernel.id, "second") as other:
        if way == "rest":
            api(server, "POST", f"/{kernel.id}/restart")
        else:
            kernel.ask("shutdown", channel="control", restart=True)
        old = ["busy", "shutdown_reply", "idle", *(["restarting"] if way == "message" else [])]
        heard = Answer(json.loads(other.socket.recv(60)) for _ in range(len(old) + 3))
    assert heard.kinds == [*old, "starting", "busy", "idle"]
    assert heard.all("shutdown_reply") == [{"status": "ok", "restart": True}]
    assert heard[0]["header"]["session"] != heard[-1]["header"]["session"]


@pytest.mark.parametrize("way", ["rest", "message"])
def test_an_ended_kernel_answers_its_cells_and_closes(server, kernel, way):
    running, waiting = kernel.start(WAIT), kernel.start("1")
    kernel.until(running, "stream")
    if way == "rest":
        assert api(server, "DELETE", f"/{kernel.id}").status_code == 204
    else:
        assert kernel.ask("shutdown", channel="control") == {"status": "ok", "restart": False}
    assert [kernel.until(name).reply["status"] for name in (running, waiting)] == ["error", "aborted"]
    with pytest.raises(ConnectionClosed, match="The kernel has ended"):
        kernel.until("nothing")
    assert api(server, "GET", f"/{kernel.id}").status_code == 404


def test_pictures_are_shown_once_and_html_never(kernel):
    first = kernel.run("import matplotlib.pyplot as plt\n%matplotlib inline\nplt.plot([1, 2]);")
    (shown,) = first.all("display_data")
    assert base64.b64decode(shown["data"]["image/png"]).startswith(b"\x89PNG")
    second = kernel.run("plt.plot([2, 1]); len(plt.gca().lines)")
    assert (second.value, len(second.all("display_data"))) == ("1", 1)

    page = kernel.run("class Page:\n    def _repr_html_(self): return '<script>1</script>'\ndisplay(Page())")
    assert not page.all("display_data") and "not shown: output-1.html" in page.text("stderr")
    many = kernel.run("for n in range(34): open(f'{n}.png', 'wb').write(b'\\x89PNG')")
    assert len(many.all("display_data")) == 32 and "not shown: 32.png, 33.png" in many.text("stderr")


def test_every_request_gets_its_reply(kernel):
    kernel.run(
        "import math\nclass A:\n    @property\n    def p(self): raise SystemExit\n    def f(self, n): 'Doc.'\na = A()"
    )
    assert (
        kernel.ask("kernel_info")["language_info"]["version"]
        == kernel.run("import sys; print(end=sys.version.split()[0])").text()
    )
    found = kernel.ask("complete", code="'😀' + math.sq + 1", cursor_pos=13)
    assert (found["matches"], found["cursor_start"], found["cursor_end"]) == (["sqrt"], 11, 13)
    assert kernel.ask("complete", code="a.", cursor_pos=2)["matches"] == ["f", "p"]
    assert kernel.ask("complete", code="a.p.", cursor_pos=4)["status"] == "ok"
    assert kernel.ask("complete", code="no.such", cursor_pos=99)["matches"] == []
    assert kernel.ask("complete", code=1)["status"] == "error"
    assert kernel.ask("inspect", code="a.f(3, ", cursor_pos=7)["data"] == {"text/plain": "f(n)\n\nDoc."}
    assert kernel.ask("inspect", code="nothing", cursor_pos=2)["found"] is False
    for code, status in {
        "1": "complete",
        "a = 1\nb = 2": "complete",
        "if a:": "incomplete",
        "if a:\n  1": "incomplete",
        "if a:\n  1\n": "complete",
        "(1,": "incomplete",
        "1 +* 2": "invalid",
    }.items():
        assert kernel.ask("is_complete", code=code)["status"] == status, code
    assert kernel.ask("is_complete", code="if a:")["indent"] == "    "
    assert kernel.ask("history", hist_access_type="tail", n=5) == {"status": "ok", "history": []}
    assert kernel.ask("comm_info") == {"status": "ok", "comms": {}}
    assert kernel.ask("debug", channel="control", seq=4, command="debugInfo")["success"] is False
    assert kernel.ask("create_subshell", channel="control")["status"] == "error"
    opened = kernel.until(kernel.send("comm_open", comm_id="c", target_name="jupyter.widget.control"))
    assert opened.kinds == ["busy", "comm_close", "idle"]


@pytest.mark.parametrize(
    "frame",
    [
        "",
        "[]",
        '{"header": 1}',
        b"\0\0",
        '{"header": {"msg_id": 1, "msg_type": "a\\"_request"}}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
def test_what_is_no_message_closes_only_that_connection(server, kernel, frame):
    with Channels(server, kernel.id) as other, pytest.raises(ConnectionClosed, match=r"1007.*msg_type"):
        other.socket.send(frame)
        other.socket.recv(30)
    assert kernel.run("1").value == "1"


def test_ipythons_lines_run_as_commands(kernel):
    answer = kernel.run("open('a', 'w').write('1')\n!cat a; false\nprint(2)\n1 / 0")
    assert answer.text() == "12\n" and "line 4" in "".join(answer.reply["traceback"])


@pytest.mark.parametrize(
    "cell",
    [
        "s = '''\n!ls\n%matplotlib inline\n'''",
        "x = (1\n% 2\n!= 3)",
        "x = 1 \\\n!= 2",
        "s = 'a\\\n!ls'",
        "# '''\ns = '''\n!ls'''",
        's = """\\"""\n!ls"""',
        "!rm {name}",
        "!echo $name",
        "%time 1",
    ],
)
def test_python_is_never_taken_for_an_ipython_line(cell):
    assert list(magics.split(cell)) == [("python", cell)]


@pytest.mark.parametrize("session_id", ["first", ""])
def test_a_client_that_comes_back_gets_what_it_missed(server, session_id):
    with new_kernel(server, session_id) as first, Channels(server, first.id, "watcher") as watcher:
        code = "import time\ntry: print('go'); time.sleep(50)\nexcept KeyboardInterrupt: print('missed')"
        first.until(running := first.start(code), "stream")
        first.drop()
        assert eventually(lambda: api(server, "GET", f"/{first.id}").json()["connections"] == 1)
        watcher.ask("interrupt", channel="control")
        assert "execute_reply" not in watcher.until(running).kinds
        with Channels(server, first.id, session_id) as second:
            answer = second.until(running)
            assert answer.text().endswith("missed\n") and "go" not in answer.text() and answer.reply


def test_a_cell_that_is_sent_again_does_not_run_again(server, kernel):
    code = "runs = globals().get('runs', 0) + 1; print('go'); import time; time.sleep(1); runs"
    kernel.until(kernel.start(code, msg_id="once"), "stream")
    for session_id in "other", "first":  # while it runs, and after it
        with Channels(server, kernel.id, session_id) as again:
            answer = again.run(code, msg_id="once")
            assert (answer.value, answer.reply["status"]) == ("1", "ok") and "go" in answer.text()
    with Channels(server, kernel.id) as again:
        assert again.run("runs").value == "1"
        assert "not run again" in again.run(code, msg_id="once").reply["evalue"]


def test_a_reader_that_stalls_holds_up_nobody_and_is_told_what_it_lost(server, kernel):
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", server.port))
    with Channels(server, kernel.id, sock=narrow, max_queue=1) as stalled:
        for _ in range(8):
            assert len(kernel.run("print('字' * 600_000)").text()) == 600_001
        last = kernel.until(name := kernel.start("print('字' * 600_000)"))
        assert "Output is left out" in stalled.until(name).text("stderr") and not last.text("stderr")
        assert sum(len(json.dumps(message)) for message in stalled.heard) < 24 << 20


def test_a_kernel_belongs_to_its_token(server, kernel):
    bob = server.tokens["bob"]
    assert kernel.id in api(server, "GET").text and kernel.id not in api(server, "GET", token=bob).text
    for method, tail in ("GET", ""), ("DELETE", ""), ("POST", "/interrupt"), ("POST", "/restart"):
        theirs, none = (api(server, method, f"/{name}{tail}", bob) for name in (kernel.id, "none"))
        assert (theirs.status_code, theirs.text) == (404, none.text)
    as_bob = type("Bob", (), {"token": bob, "port": server.port})
    with pytest.raises(InvalidStatus, match="404"):
        Channels(as_bob, kernel.id)
    assert kernel.run("1").value == "1"


def test_a_request_for_a_kernel_sets_nothing_of_the_servers(server, tmp_path):
    (tmp_path / "canary").write_text("host")
    wishes = {
        "name": "python3",
        "path": str(tmp_path),
        "env": {"KERNEL_WORKING_DIR": str(tmp_path), "WISH": "1"},
    }
    with Channels(server, api(server, "POST", json=wishes).json()["id"]) as kernel:
        assert kernel.run("import os; os.listdir(), 'WISH' in os.environ").value == "([], False)"
    api(server, "DELETE", f"/{kernel.id}")
    assert "only kernel here is python3" in api(server, "POST", json={"name": "../ir"}).json()["message"]
    assert api(server, "POST", content="[1]").status_code == 400


def test_a_stop_and_a_cut_are_told(tight):
    with new_kernel(tight) as kernel:
        kernel.run("x = 1")
        stopped = kernel.run("x = 2; sum(range(10**12))").reply
        assert (stopped["ename"], stopped["evalue"]) == ("TimeoutError", "Stopped at the time limit of 2 s.")
        assert "as they were before this call" in stopped["traceback"][-1]
        assert (
            kernel.run("print('a' * 200 + 'b' * 999 + 'c' * 199)").text()
            == f"{'a' * 200}\n[... 999 characters left out ...]\n{'c' * 199}\n"
        )

        assert kernel.run("x = 3; import os; os._exit(1)", silent=True).reply["status"] == "error"
        after = kernel.run("x")
        assert after.value == "1" and "as they were before" in after.text("stderr")
        refused = kernel.run("!rm a\nx")
        assert refused.value == "1" and "`rm`" in refused.text("stderr")


def test_the_caps_hold(tight):
    with new_kernel(tight) as kernel, new_kernel(tight):
        refusal = api(tight, "POST")
        assert refusal.status_code == 429 and "--token-sessions" in refusal.text
        sent = [kernel.start(code, stop_on_error=False) for code in (WAIT, "1", "2", "3")]
        assert "--waiting-calls" in kernel.until(sent[3]).reply["evalue"]
        kernel.ask("interrupt", channel="control")
        assert kernel.until(sent[2]).value == "2" and kernel.run("4").value == "4"


def test_a_kernel_outlasts_the_server(tight):
    with new_kernel(tight) as kernel:
        kernel.run(code := "x = 1; lost = (n for n in [1])", msg_id="before")
        assert tight.stop() == 0
        with Channels(tight.start(), kernel.id) as again:
            answer = again.run("x")
            assert (answer.value, answer.reply["execution_count"]) == ("1", 2)
            assert "without these variables: lost" in answer.text("stderr")
            assert "not run again" in again.run(code, msg_id="before").reply["evalue"]
    assert "Traceback" not in tight.log()
