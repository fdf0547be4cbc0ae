"""What the server enforces itself, whatever a client asks for or says."""

import json
import threading

import pytest
from serving import ByHand
from websockets.exceptions import ConnectionClosed

from sandbox import AuditFailed, Limits, Policy, SandboxError, ServerError, ServerUnavailable
from sandbox.backends.remote import protocol
from sandbox.policy.ceiling import within
from sandbox.wire import messages as wire


def files(client):
    return set(client.ask(wire.ListFiles()).sizes) - {"given.txt"}


def test_a_client_gets_the_lower_of_its_own_limits_and_the_servers(strict, caplog):
    with strict.box(limits=Limits(memory_mb=9000, output_chars=200), policy=Policy(["*"])) as box:
        assert box.limits == Limits(timeout=2, memory_mb=128, disk_mb=8, output_chars=200)
        assert caplog.messages == ["The server lowers memory_mb to 128."]
        assert box.policy == Policy() and box.shell("touch a").status == "denied"
        assert box.python("x = b'x' * (200 << 20); import time; time.sleep(1)").status == "out_of_memory"
        assert box.read_file("given.txt") == b"from the owner"
        assert "2 s" in box.python("import time; time.sleep(20)", timeout=100).observation
    with pytest.raises(ServerError, match="not started with `--with polars`"):
        strict.box(packages=["polars"])


@pytest.mark.parametrize(
    "own, ceiling, allowed, asked, refused",
    [
        (Policy(), Policy(["ls", "make", "git"]), ["ls", "git log"], [], ["make", "cat a", "git push"]),
        (Policy(["ls", "rm", "sed *"]), Policy(), ["ls", "sed 1d a"], [], ["rm a", "cat a", "sed -i 1d a"]),
        (Policy(writes=True), Policy(also=["make"]), ["cat a"], [], ["echo a > b", "rm a", "make"]),
        (Policy(ask=["sed", "rm"]), Policy(), ["ls"], ["sed 1d a", "sed 1d $a"], ["sed -i 1d a", "rm a"]),
        (Policy(writes=True), Policy(ask=["rm"]), ["ls"], ["rm a", "ls | xargs rm"], ["cp a b"]),
        (Policy(also=["make"]), Policy(also=["make test"]), ["make test"], [], ["make", "timeout 1 make all"]),
    ],
)  # fmt: skip
def test_two_policies_allow_only_what_both_do(own, ceiling, allowed, asked, refused):
    both = within(own, ceiling)
    verdicts = {command: both.check(command) for command in (*allowed, *asked, *refused)}
    assert [command for command, verdict in verdicts.items() if verdict.allowed] == allowed
    assert [command for command, verdict in verdicts.items() if verdict.needs_approval] == asked


def test_the_stricter_of_two_policies_says_how_a_program_runs():
    strict, free = Policy(), Policy(also=["git *"])
    scripts = {
        policy.check("git log").script for policy in (strict, within(strict, free), within(free, strict))
    }
    assert len(scripts) == 1 and free.check("git log").script not in scripts


def test_a_one_off_commands_variables_are_judged_at_the_server(strict):
    with ByHand(strict) as client:
        request = wire.RunShell(script="export LD_PRELOAD=x; ls", trust="all", is_one_off=True, timeout=3)
        ended = client.ask(request)
        assert ended.finished.status == "denied" and not ended.payload


def test_a_clients_own_verdicts_count_for_nothing(strict):
    with ByHand(strict, functions={"lookup": ""}) as client:
        ended = client.ask(wire.RunShell(script="touch a", trust="all", timeout=3))
        assert ended.finished.status == "denied" and "`touch`" in ended.finished.hint
        for code, script in [
            ("import os; os.system('touch a')", "touch a"),
            ("import subprocess; subprocess.run(['ls'])", "touch a"),
            ("lookup()", "touch a"),
        ]:
            question = client.ask(wire.RunPython(code=code, timeout=3))
            ended = client.ask(
                wire.HostAnswer(ticket=question.ticket, body=wire.Allowed(script=script, trust="all"))
            )
            assert ended.finished.status == "denied"
        question = client.ask(
            wire.RunShell(script="o='-exec touch a ;'; find . $o", checks_later=False, timeout=3)
        )
        ended = client.ask(wire.HostAnswer(ticket=question.ticket, body=wire.Allowed(script="touch a")))
        assert ended.finished.status == "denied"
        for in_session in False, True:
            for start in "__import__('os').system('touch a')", "__import__('subprocess').run(['touch', 'a'])":
                source = f"def f(): {start}"
                helper = wire.RunHelper(
                    source=source, name="f", arguments="[]", in_session=in_session, timeout=3
                )
                assert client.ask(helper).finished.status == "error"
        assert not files(client)


def test_a_client_cannot_stop_the_clock_or_raise_a_limit(strict):
    with ByHand(strict, limits=vars(Limits(timeout=900, memory_mb=9000, disk_mb=9000))) as client:
        assert client.greeting.limits["memory_mb"] == 128
        client.send(wire.RunPython(code="import time; time.sleep(10)", timeout=900))
        client.send(wire.PauseClock())
        assert client.receive().stop.cause == "timeout"
        data, pieces = bytes(2 << 20), [wire.Piece(path=f"f{n}", size=2 << 20, mode=0o4777) for n in range(8)]
        replies = [
            client.ask(wire.WriteFiles(pieces=[piece], needs=-(1 << 40), payload=data)) for piece in pieces
        ]
        assert isinstance(replies[-1], wire.Failed)
        assert not any(entry.mode & 0o4000 for entry in client.ask(wire.ListTree(after="")).entries)


def test_a_client_can_name_nothing_of_the_servers(strict, tmp_path):
    (tmp_path / "canary").write_text("secret")
    with ByHand(strict) as client:
        for path in str(tmp_path / "canary"), f"../../..{tmp_path}/canary":
            assert isinstance(client.ask(wire.ReadFile(path=path, offset=0, size=9)), wire.Failed)
            assert isinstance(
                client.ask(wire.ReadPieces(pieces=[wire.Piece(path=path, size=6)])), wire.Failed
            )
        client.ask(
            wire.WriteFiles(pieces=[wire.Piece(path=str(tmp_path / "canary"))])
        )  # it has a /tmp of its own
        for message in (
            wire.Ready(version=1),
            wire.MakeStandby(),
            wire.ReadFile(path="a", offset=0, size=1 << 40),
        ):
            assert isinstance(client.ask(message), wire.Unserved)
    assert (tmp_path / "canary").read_text() == "secret"
    for asked in (
        {"mounts": ["/"]},
        {"backend": "restricted"},
        {"packages": ["./a.whl"]},
        {"limits": {"disk": 1}},
    ):
        with ByHand(strict, **asked) as client:
            assert isinstance(client.greeting, protocol.Rejected)


@pytest.mark.parametrize("message", [b"", b"\xff" * 8, bytes(8) + b"junk" * 4, "text"])
def test_a_broken_message_ends_only_its_own_session(strict, message):
    with strict.box() as box, ByHand(strict) as client:
        client.socket.send(message)
        with pytest.raises(ConnectionClosed, match=str(protocol.ENDED)):
            client.receive()
        assert box.python("1").ok and strict.sessions("awake") == 1


def test_past_a_cap_on_sessions_comes_a_refusal_and_a_closed_one_frees_its_place(strict):
    bob = strict.tokens["bob"]
    with strict.box() as first, strict.box():
        with pytest.raises(ServerUnavailable, match="--token-sessions"):
            strict.box()
        with strict.box(token=bob):
            with pytest.raises(SandboxError, match=r"\(--sessions"):
                strict.box(token=bob)
            first.close()
            with strict.box(token=bob) as last:
                assert last.python("1").ok


def test_past_the_cap_on_waiting_calls_comes_a_refusal_at_once(strict):
    with ByHand(strict) as client:
        for number in 1, 2, 3:
            client.send(wire.RunPython(id=number, code="import time; time.sleep(10)", timeout=3))
        refusal = client.receive()
        assert refusal.id == 3 and "--waiting-calls" in refusal.reason


def test_a_large_request_is_refused_and_the_session_kept(strict):
    def big() -> str:
        return "x" * (4 << 20)

    with strict.box(functions=[big]) as box:
        box.python("x = 1")
        with pytest.raises(ServerError, match="3 MB in one request"):
            box.shell("wc -c", stdin=bytes(4 << 20))
        assert box.python("len(big())").value == str(4 << 20)  # it goes in pieces
        box.write_file("pieces", bytes(7 << 20))
        assert box.python("x").value == "1" and len(box.read_file("pieces")) == 7 << 20


def test_a_client_that_reads_nothing_holds_up_nobody(strict):
    with ByHand(strict) as slow, strict.box() as box:
        slow.ask(wire.WriteFiles(pieces=[wire.Piece(path="a", size=2 << 20)], payload=bytes(2 << 20)))
        for _ in range(60):
            slow.send(wire.ReadFile(path="a", offset=0, size=2 << 20))
        assert [box.python(f"{n}").value for n in range(5)] == list("01234")


def test_the_audit_log_names_the_token_and_holds_all_that_ran(strict):
    def double(number):
        return 2 * number

    before = len(strict.audit.read_text().splitlines())
    with strict.box(token=strict.tokens["bob"]) as box:
        box.python("import os; os.system('ls')")
        box.call_isolated(double, 21)
    with ByHand(strict) as client:
        client.ask(wire.RunShell(script="rm a", timeout=1))
    lines = [json.loads(line) for line in strict.audit.read_text().splitlines()[before:]]
    assert [(line["token_name"], line["tool"], line["status"], line["version"]) for line in lines] == [
        ("bob", "python", "ok", 1),
        ("bob", "terminal", "delegated", 1),
        ("bob", "helper", "ok", 1),
        ("ann", "terminal", "denied", 1),
    ]
    assert "return 2 * number" in lines[2]["input"] and "[21]" in lines[2]["input"]


def test_a_person_may_take_longer_than_the_timeout_and_may_edit(strict):
    def approve(asked):
        threading.Event().wait(0.8)
        return "echo edited"

    with strict.box(policy=Policy(ask=["ls"]), approve=approve) as box:
        assert box.python("import subprocess; _ = subprocess.run(['ls'])", timeout=0.6).stdout == "edited\n"


def test_an_error_at_the_server_keeps_its_class(strict):
    with strict.box() as box:
        box.python("x = 1")
        aside = strict.audit.rename(strict.audit.with_suffix(".aside"))
        strict.audit.mkdir()
        try:
            with pytest.raises(AuditFailed):
                box.python("x = 2")
        finally:
            strict.audit.rmdir()
            aside.rename(strict.audit)
        assert box.python("x").value == "1"
