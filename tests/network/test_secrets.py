"""Secrets, from one sandbox to servers on the loopback that echo what they are sent."""

import base64
import copy
import html
import json
import pickle
import socket
import zlib
from urllib.parse import quote, quote_plus

import pytest
import trustme
from listeners import WebServer, World

from sandbox import Sandbox, Secret
from sandbox.network.scrubbing import Scrubber
from sandbox.network.secrets import Substitution, placeholder

VALUE, OTHERS = "k3y/with+odd=chars&more", "the-other-hosts-key"
HELD = placeholder("TOKEN")
CLIENT = """
import base64, http.client, os, socket, ssl, urllib.request
TOKEN, OTHER = os.environ["TOKEN"], os.environ["OTHER"]
def get(path, host="api.test", method="GET", body=None, kind=http.client.HTTPSConnection, **headers):
    connection = kind(host)
    connection.request(method, path, body, {"Authorization": "Bearer " + TOKEN, **headers})
    reply = connection.getresponse()
    return reply.status, str(reply.headers), reply.read().decode()
def raw(text, name="api.test", context=ssl.create_default_context()):
    with context.wrap_socket(socket.create_connection(("api.test", 443)), server_hostname=name) as s:
        s.sendall(text.encode())
        return s.recv(12).decode()
"""


@pytest.fixture(scope="module")
def database():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        yield listener


@pytest.fixture(scope="module")
def shared(any_backend, settings, web, secure_web, database):
    world = World(settings)
    with WebServer(trustme.CA().issue_cert("forged.test")) as forged:
        world.add("api.test", 80, web.port)
        world.add("api.test", 5432, database.getsockname()[1])
        for name in ("api.test", "other.test", "a.wild.test", "misnamed.test"):
            world.add(name, 443, secure_web.port)
        world.add("forged.test", 443, forged.port, address="93.184.216.35")
        secrets = {
            "TOKEN": Secret(VALUE + "\n", hosts=["api.test", "forged.test", "misnamed.test"]),
            "OTHER": Secret(OTHERS, hosts=["other.test"]),
        }
        hosts = ["api.test", "api.test:5432", "other.test", "*.wild.test", "forged.test", "misnamed.test"]
        with Sandbox(any_backend, network=hosts, secrets=secrets) as box:
            assert box.python(CLIENT).ok
            yield box, forged


@pytest.fixture
def run(shared, web, secure_web):
    """Runs a snippet, and checks that nothing in its result holds a value."""

    def run(code):
        result = shared[0].python(code)
        for value in (VALUE, quote(VALUE, safe=""), OTHERS):
            assert value not in str(result.to_dict())
        return result

    web.requests.clear()
    secure_web.requests.clear()
    return run


def test_the_value_goes_into_headers_and_the_address_but_not_the_body(run, secure_web):
    status, headers, body = eval(
        run("get('/?key=' + TOKEN, method='POST', body=TOKEN, Cookie='a=' + TOKEN)").value
    )
    path, sent, sent_body = secure_web.requests[0]
    assert (path, sent["Authorization"], sent["Cookie"]) == (
        f"/?key={quote(VALUE, safe='')}",
        f"Bearer {VALUE}",
        f"a={VALUE}",
    )
    assert sent_body == HELD.encode()
    assert json.loads(body) == {"seen": f"Bearer {HELD}", "path": f"/?key={HELD}", "query": {"key": HELD}}
    assert status == 200 and f"X-Seen: Bearer {HELD}" in headers and f"Content-Length: {len(body)}" in headers


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_basic_credentials_are_filled_in_and_come_back_as_they_were_sent(run, secure_web, user):
    held = base64.b64encode(f"{user}:{HELD}".encode()).decode()
    body = eval(run(f"get('/', Authorization='Basic {held}')").value)[2]
    assert base64.b64decode(secure_web.requests[0][1]["Authorization"][6:]).decode() == f"{user}:{VALUE}"
    assert json.loads(body)["seen"] == f"Basic {held} {user}:{HELD}"


@pytest.mark.parametrize("path", ["/bytewise", "/packed?as=gzip"])
def test_an_echo_is_found_across_chunks_and_under_compression(run, path):
    assert json.loads(eval(run(f"get({path!r})").value)[2])["seen"] == f"Bearer {HELD}"


def test_a_reply_that_cannot_be_searched_is_withheld(run):
    result = run("get('/packed?as=br')[0]")
    assert result.value == "403" and "compressed" in result.observation


@pytest.mark.parametrize("header", ["Range", "x-ms-range", "Own-Range"])
def test_a_value_that_the_server_has_kept_cannot_be_read_in_ranges(run, secure_web, header):
    secure_web.kept = b"." * 5000 + VALUE.encode() + b"." * 5000
    ranges = ["5000-5005", "5006-5021", "5010-", "0-5010", "-5010", "5000-5005,5006-5030"]
    result = run(f"{{get('/kept', **{{{header!r}: 'bytes=' + each}})[0] for each in {ranges}}}")
    assert result.value == "{403}" and "api.test:443 was refused" in result.observation


def test_a_range_with_no_value_in_it_comes_exactly(run, secure_web):
    secure_web.kept = body = b"".join(b"%07d," % number for number in range(400_000))
    size = len(body)
    run("import zlib")
    for asked, start, end in [
        ("0-0", 0, 1),
        ("7000-7009", 7000, 7010),
        ("-8", size - 8, size),
        (f"-{size + 9}", 0, size),
        ("9-", 9, size),
        (f"{size - 2}-{size + 50}", size - 2, size),
    ]:
        code = f"status, headers, body = get('/kept', Range='bytes={asked}'); print(status, zlib.crc32(body.encode()), headers)"
        heard = run(code).stdout
        assert heard.startswith(f"206 {zlib.crc32(body[start:end])} ")
        assert f"bytes {start}-{end - 1}/{size}\n" in heard and f"Content-Length: {end - start}\n" in heard
    assert run(f"get('/kept', Range='bytes={size}-')[0]").value == "416"
    secure_web.kept = b"." * 5000 + VALUE.encode() + b"." * 5000  # and the server gives less than it is asked
    assert set(eval(run("get('/kept?most=5010', Range='bytes=0-9000')[2]").value)) == {"."}


@pytest.mark.parametrize("size", [100, 9 << 20])
def test_a_download_that_the_server_cuts_short_does_not_look_whole(run, size):
    result = run(f"urllib.request.urlopen('https://api.test/cut-short?size={size}').read()")
    assert not result.ok and "cut short" in result.observation


def test_long_bodies_and_replies_with_none_pass_whole(run, secure_web):
    assert run(f"len(get('/zeros?size={9 << 20}', method='POST', body=bytes(3 << 20))[2])").value == str(
        9 << 20
    )
    assert len(secure_web.requests[0][2]) == 3 << 20
    assert "Content-Length: 77" in run("get('/zeros?size=77', method='HEAD')").value


def test_a_kept_connection_outlasts_the_servers_end_of_it(run, secure_web):
    secure_web.has_closed.clear()
    run(
        "kept = http.client.HTTPSConnection('api.test'); kept.request('GET', '/then-close'); kept.getresponse().read()"
    )
    assert secure_web.has_closed.wait(30)
    again = "kept.request('POST', '/', b'x'); reply = kept.getresponse(); reply.read(); reply.status"
    assert [run(again).value, run(again).value] == ["200", "200"]


def test_a_secret_goes_to_no_other_host_even_after_a_redirect(run, secure_web):
    run("get('/', 'other.test', Own=OTHER)")
    run("get('/', 'a.wild.test')")
    assert [each[1]["Authorization"] for each in secure_web.requests] == [f"Bearer {HELD}"] * 2
    assert secure_web.requests[0][1]["Own"] == OTHERS
    secure_web.requests.clear()
    assert run("get('/redirect?to=https://a.wild.test/')[0]").value == "302" and len(secure_web.requests) == 1
    run(
        "urllib.request.urlopen(urllib.request.Request('https://api.test/redirect?to=https://a.wild.test/?key=' + TOKEN, headers={'Key': TOKEN})).status"
    )
    assert (secure_web.requests[-1][0], secure_web.requests[-1][1]["Key"]) == (f"/?key={HELD}", HELD)


def test_only_a_secrets_hosts_have_their_tls_opened(run):
    issuer = "str(ssl.create_default_context().wrap_socket(socket.create_connection(({0!r}, 443)), server_hostname={0!r}).getpeercert()['issuer'])"
    assert "Sandcell" in run(issuer.format("api.test")).value
    assert "trustme" in run(issuer.format("a.wild.test")).value
    assert run("'PRIVATE' in open(os.environ['SSL_CERT_FILE']).read()").value == "False"


def test_plain_http_beyond_the_loopback_carries_no_secret(run, web):
    result = run("get('/', kind=http.client.HTTPConnection)[0]")
    assert result.value == "403" and "only sent over HTTPS" in result.observation and web.requests == []
    assert run("urllib.request.urlopen('http://api.test/').status").value == "200"


@pytest.mark.parametrize("host", ["forged.test", "misnamed.test"])
def test_a_server_whose_certificate_does_not_hold_gets_nothing(run, shared, secure_web, host):
    result = run(f"get('/', {host!r})[0]")
    assert result.value == "502" and "certificate" in result.observation
    assert shared[1].requests == secure_web.requests == []


@pytest.mark.parametrize(
    "request_head",
    [
        "GET / HTTP/1.1\r\nHost: other.test",
        "GET / HTTP/1.1\r\nHost: api.test:8443",
        "GET / HTTP/1.1\r\nHost: api.test@other.test",
        "GET / HTTP/1.1\r\nHost: api.test\r\nHost: other.test",
        "GET / HTTP/1.0",
        "GET https://other.test/ HTTP/1.1\r\nHost: api.test",
        "CONNECT other.test:443 HTTP/1.1\r\nHost: api.test",
        "TRACE / HTTP/1.1\r\nHost: api.test",
        "POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 4\r\nTransfer-Encoding: chunked",
        "GET / HTTP/1.1\r\nHost: api.test\r\nConnection: upgrade\r\nUpgrade: websocket",
    ],
)
def test_a_request_that_could_be_read_as_anothers_is_not_sent_on(run, secure_web, request_head):
    result = run(f"raw({request_head + chr(13) + chr(10) + 'Key: ' + HELD + (chr(13) + chr(10)) * 2!r})")
    assert result.value in ("'HTTP/1.1 403'", "'HTTP/1.1 502'") and "api.test:443" in result.observation
    assert secure_web.requests == []


def test_the_name_in_tls_must_be_the_listed_hosts(run, secure_web):
    result = run(
        "raw(f'GET / HTTP/1.1\\r\\nHost: api.test\\r\\nKey: {TOKEN}\\r\\n\\r\\n', 'other.test', ssl._create_unverified_context())"
    )
    assert "another host's name" in result.observation and secure_web.requests == []


@pytest.mark.parametrize("server_is_first", [True, False])
def test_a_database_on_a_secrets_host_is_left_alone(run, database, server_is_first):
    run("db = socket.create_connection(('api.test', 5432))")
    with database.accept()[0] as server:
        if server_is_first:
            server.sendall(b"hi")
            assert run("db.recv(2)").value == "b'hi'"
        run("db.sendall(b'\\0' + TOKEN.encode()); db.close()")
        assert server.makefile("rb").read() == b"\0" + HELD.encode()


def test_a_value_is_scrubbed_wherever_a_body_is_cut_and_nothing_else_is_held_back():
    substitution = Substitution({"TOKEN": Secret(VALUE, hosts="api.test")})
    body = f"k3 {VALUE}{VALUE} k3y/ {quote(VALUE, safe='')} k".encode()
    for cut in range(len(body)):
        scrubber = substitution.scrubber()
        scrubbed = scrubber.feed(body[:cut]) + scrubber.feed(body[cut:]) + scrubber.end()
        assert scrubbed == f"k3 {HELD}{HELD} k3y/ {HELD} k".encode()
    assert Scrubber({b"abc": b""}).feed(b"data: an event\n\n") == b"data: an event\n\n"
    for before in (b"", b"x", b"xy"):  # as when a server shows what an earlier request held
        assert VALUE[1:-1].encode() not in base64.b64decode(
            substitution.scrubber().whole(base64.b64encode(before + VALUE.encode())) + b"==", validate=False
        )


ENCODERS = {
    "nothing": str,
    "an address": lambda text: quote(text, safe=""),
    "a form": quote_plus,
    "JavaScript's addresses": lambda text: quote(text, safe="!'()*"),
    "Java's forms": lambda text: quote_plus(text, safe="*").replace("~", "%7E"),
    "JSON": lambda text: json.dumps(text)[1:-1],
    "PHP's JSON": lambda text: json.dumps(text)[1:-1].replace("/", "\\/"),
    "Go's JSON": lambda text: json.dumps(text, ensure_ascii=False)[1:-1].replace("&", "\\u0026"),
    ".NET's JSON": lambda text: json.dumps(text)[1:-1].replace("+", "\\u002B").replace("&", "\\u0026"),
    "HTML": html.escape,
    "PHP's HTML": lambda text: html.escape(text).replace("&#x27;", "&#039;"),
    "Mustache's HTML": lambda text: html.escape(text).replace("/", "&#x2F;").replace("=", "&#x3D;"),
}


@pytest.mark.parametrize("outer", ENCODERS)
def test_a_value_is_scrubbed_under_any_two_escapings(outer):
    value = "k3y/a+b=c&d'e~f g%é"
    substitution = Substitution({"TOKEN": Secret(value, hosts="api.test")})
    for inner in ENCODERS:
        body = f"[{ENCODERS[outer](ENCODERS[inner](value))}]".encode()
        scrubber = substitution.scrubber()
        bytewise = b"".join(scrubber.feed(bytes([byte])) for byte in body) + scrubber.end()
        assert bytewise == scrubber.whole(body) == f"[{HELD}]".encode(), inner


def test_base64_is_scrubbed_when_it_is_escaped_or_in_the_alphabet_for_addresses():
    value = "ab?cd>ef?gh>ij?kl>"
    scrubber = Substitution({"TOKEN": Secret(value, hosts="api.test")}).scrubber()
    encoded = base64.b64encode(value.encode()).decode()
    for text in (quote_plus(encoded), encoded.replace("/", "\\/"), encoded.translate({43: "-", 47: "_"})):
        assert text != encoded and base64.b64decode(scrubber.whole(text.encode())).strip() == HELD.encode()


def test_a_secret_shows_its_value_nowhere_and_mistakes_are_clear_errors():
    secret = Secret(VALUE, hosts="api.test")
    assert VALUE not in repr({"A": copy.deepcopy(secret)})
    assert secret == Secret(VALUE, hosts=["API.test"]) != Secret(OTHERS, hosts="api.test")
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(secret)
    for mistake, words in [
        (lambda: Secret(None, hosts="api.test"), "variable set"),
        (lambda: Secret(" ", hosts="api.test"), "one line"),
        (lambda: Secret(f"{VALUE}\r\nX: y", hosts="api.test"), "one line"),
        (lambda: Secret(VALUE, hosts=[]), "needs the hosts"),
        (lambda: Sandbox(secrets={"A": secret}), "may not reach"),
        (lambda: Sandbox(network=["api.test"], secrets={"A": VALUE}), "names and Secrets"),
        (lambda: Sandbox(network=["api.test"], secrets={"PATH": secret}), "another name"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words) as error:
            mistake()
        assert VALUE not in str(error.value)
