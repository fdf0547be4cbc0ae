"""Who gets in, and what the server shows of itself."""

import http.client
import json
import socket
import ssl

import httpx
import pytest
from serving import TOKENS, ByHand, Served
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from sandbox import SandboxError
from sandbox.agent.cli import main
from sandbox.backends.remote import protocol

ANN, BOB = TOKENS["ann"], TOKENS["bob"]
AS_ANN = {"Authorization": f"Bearer {ANN}"}


def ask(server, path, headers=AS_ANN, method="GET", body=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    try:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


@pytest.mark.parametrize(
    "path, headers, status",
    [
        ("/healthz", {}, 200),
        ("/metrics", AS_ANN, 200),
        ("/metrics", {"Authorization": f"token {BOB}"}, 200),
        (f"/api/kernels?token={ANN}", {}, 200),
        (f"/metrics?token={ANN}", {}, 401),
        *((path, {}, 401) for path in ("/metrics", "/mcp", "/api/kernels", "/nothing", "/healthz/../metrics")),
        *(("/metrics", {"Authorization": wrong}, 401) for wrong in ("Bearer ", f"Bearer {ANN[:-1]}", f"Basic {ANN}", "Bearer é", "Bearer unused-0123456789")),
        (f"/api/kernels?token={ANN}x", {}, 401),
        *(("/metrics", AS_ANN | {"Host": host}, 200) for host in ("localhost:1", "[::1]:8765", "box.example", "BOX.example:443")),
        *(("/metrics", AS_ANN | {"Host": host}, 403) for host in ("evil.example", "127.0.0.1.evil.example", "", "[", "192.0.2.1")),
        ("/healthz", {"Host": "evil.example"}, 403),
        ("/metrics", AS_ANN | {"Origin": "https://app.example"}, 200),
        *(("/metrics", AS_ANN | {"Origin": origin}, 403) for origin in ("https://evil.example", "null", "http://localhost:3000")),
    ],
)  # fmt: skip
def test_token_host_and_origin_are_checked(strict, path, headers, status):
    got, text = ask(strict, path, headers)
    assert got == status and ANN[:-1] not in text


@pytest.mark.parametrize(
    "path, options, status",
    [
        (protocol.PATH, {}, 401),
        (f"{protocol.PATH}?token={ANN}", {}, 401),
        (f"/api/kernels/a-b-c-d-e/channels?token={ANN}", {}, 404),
        (protocol.PATH, {"additional_headers": AS_ANN, "origin": "https://evil.example"}, 403),
        (f"{protocol.FOLDER}/0.0", {"additional_headers": AS_ANN}, 400),
    ],
)
def test_a_websocket_is_checked_like_any_request(strict, path, options, status):
    with (
        pytest.raises(InvalidStatus) as caught,
        connect(f"ws://127.0.0.1:{strict.port}{path}", proxy=None, **options),
    ):
        pass
    assert caught.value.response.status_code == status
    assert ANN not in strict.log() and "rror" not in strict.log()


@pytest.mark.parametrize("framing", [b"Content-Length: 3145729\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n300001\r\n" + b"x" * 0x300001], ids=["declared", "chunked"])  # fmt: skip
def test_a_large_request_is_refused_before_its_end(strict, framing):
    with socket.create_connection(("127.0.0.1", strict.port), 60) as client:
        client.sendall(b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nAuthorization: token %b\r\n" % ANN.encode())
        client.sendall(framing)
        assert client.recv(1000).startswith(b"HTTP/1.1 413")


def test_another_token_cannot_tell_that_a_session_exists(strict):
    with strict.box() as box:
        box.python("1")
        session = box.core.connection.channel._jail.opened.session
        answers = []
        for name in session, "0" * 36:
            with ByHand(strict, BOB, first=protocol.Resume(session=name, received=0)) as other:
                answers.append(other.greeting)
        assert answers[0] == answers[1] and answers[0].is_gone
        figures = ask(strict, "/metrics", {"Authorization": f"Bearer {BOB}"})[1].splitlines()
        assert all('token="bob"' in line for line in figures if line[0] != "#")
        assert strict.sessions("awake") == 1 and strict.sessions("awake", BOB) == 0
        assert 'sandcell_calls_total{front="sandbox",status="ok",token="ann"}' in ask(strict, "/metrics")[1]
        assert json.loads(ask(strict, "/api/kernels")[1]) == []  # nor is it any other front's
        assert box.python("2").value == "2"


@pytest.mark.parametrize(
    "flags, tokens, said",
    [
        ("--host 0.0.0.0", f"ann {ANN}", "--behind-proxy"),
        ("--host 0.0.0.0 --behind-proxy", "ann short", "16 characters"),
        ("--tls-cert tokens", f"ann {ANN}", "a certificate"),
        ("", f"# a comment\n\n{ANN}", "Line 3"),
        ("", f"ann {ANN}\nann {BOB}", "Line 2"),
        ("", f"ann {ANN}\nbob {ANN}", "same token"),
        ("", "# nobody", "no token"),
    ],
)
def test_it_does_not_start_unsafely(tmp_path, monkeypatch, capsys, flags, tokens, said):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sandbox.agent.cli._prepare_process", lambda: None)
    monkeypatch.setattr("sandbox.server.manager.Manager", lambda *given: pytest.fail("it started"))
    (tmp_path / "tokens").write_text(tokens)
    assert main(["serve", "--port", "0", "--tokens", "tokens", *flags.split()]) == 125
    error = capsys.readouterr().err
    assert said in error and ANN not in error


def certificate(folder):
    import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False)
    pem = serialization.Encoding.PEM
    (folder / "cert").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return "--tls-cert", folder / "cert", "--tls-key", folder / "key"


def test_with_no_token_it_makes_one_and_tls_is_verified(any_backend, tmp_path, monkeypatch):
    with Served(
        "--backend", any_backend, *certificate(tmp_path), tokens=None, env={"SANDCELL_TOKEN": ""}
    ) as server:
        name, token = server.process.stdout.readline().strip().split("=")
        assert name == "SANDCELL_TOKEN" and len(token) >= 32 and server.url.startswith("https://127.0.0.1:")
        url = f"https://localhost:{server.port}"
        with pytest.raises(SandboxError, match="CERTIFICATE_VERIFY_FAILED"):
            server.box(url=url, token=token)
        monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(tmp_path / "cert"))
        with server.box(url=url, token=token) as box:
            assert box.python("6 * 7").value == "42"
        assert token not in server.log()


@pytest.mark.parametrize("path, method", [("/mcp", "POST"), ("/mcp/a", "DELETE"), ("/api/kernels", "GET")])
def test_only_an_allowed_page_gets_cors_and_it_still_needs_the_token(strict, path, method):
    def answer(method, origin="https://app.example", **headers):
        return httpx.request(
            method, strict.url + path, headers={"Origin": origin, **headers}, trust_env=False
        )

    wanted = "authorization,content-type,mcp-session-id,mcp-protocol-version"
    preflight = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": wanted}
    allowed = answer("OPTIONS", **preflight)
    assert allowed.is_success and allowed.headers["Access-Control-Allow-Headers"] == wanted
    assert method in allowed.headers["Access-Control-Allow-Methods"]
    without, with_token = answer(method), answer(method, **AS_ANN)
    assert without.status_code == answer("OPTIONS").status_code == 401 != with_token.status_code
    assert "Mcp-Session-Id" in with_token.headers["Access-Control-Expose-Headers"]
    for each in allowed, without, with_token:
        assert each.headers["Access-Control-Allow-Origin"] == "https://app.example"
    for refused in (
        answer("OPTIONS", "https://app.example.evil.example", **preflight),
        answer("OPTIONS", Host="evil.example", **preflight),
        answer(method, "null", **AS_ANN),
    ):
        assert refused.status_code == 403 and "access-control" not in " ".join(refused.headers)
