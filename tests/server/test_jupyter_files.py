"""A kernel's files, by Jupyter's routes and by links, with the rows of the threat model that apply."""

import base64
import contextlib
import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from kernels import Channels, api
from plain_http import Http, refusal
from serving import Served
from support import eventually

PUBLIC = "https://files.example/cell"
TEXT = '北京 "a"\\\r\n' * 30_000  # several pieces, which part inside characters
WRITES = f"""
import os
os.makedirs('out/deep')
open('out/销量 #1.csv', 'w', newline='').write({TEXT[:9]!r} * 30_000)
open('out/deep/a.bin', 'wb').write(bytes(range(256)) * 1000)
open('page.html', 'w').write('<script>1</script>')
open('.hidden', 'w').close()
"""


@pytest.fixture(scope="module")
def linking(any_backend, tmp_path_factory):
    audit = tmp_path_factory.mktemp("links") / "audit.jsonl"
    flags = f"--backend {any_backend} --file-links {PUBLIC}/ --disk-mb 4 --request-mb 2 --shell all --audit {audit}"
    with Served(*flags.split()) as server:
        server.audit = audit
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def get(linking):
    with httpx.Client(base_url=linking.url, timeout=60, verify=False, trust_env=False) as client:

        def get(path, token=linking.token, headers=None, **query):
            return client.get(path, params=query | ({"token": token} if token else {}), headers=headers)

        yield get


@contextlib.contextmanager
def new_kernel(server):
    name = api(server, "POST").json()["id"]
    try:
        with Channels(server, name) as kernel:
            yield kernel
    finally:
        api(server, "DELETE", f"/{name}")


def links_in(answer):
    """Returns each link's path at the server, from the only kind of text that Open WebUI reads."""
    text = "\n".join(each["data"]["text/plain"] for each in answer.all("display_data"))
    return dict(re.findall(rf"^Download (.*): {PUBLIC}(\S+)$", text, re.MULTILINE))


def is_inert(response):
    headers = response.headers
    return (
        (headers["Content-Type"], headers["X-Content-Type-Options"])
        == ("application/octet-stream", "nosniff")
        and headers["Content-Disposition"].startswith("attachment;")
        and "sandbox" in headers["Content-Security-Policy"]
    )


def test_contents_and_files(linking, get):
    assert get("/api/contents").json()["content"] == []
    with new_kernel(linking) as kernel:
        kernel.run(WRITES)
        for root in "", f"{kernel.id}/":
            listed = get(f"/api/contents/{root}out/").json()["content"]
            assert [(each["path"], each["type"], each["size"]) for each in listed] == [
                (f"{root}out/deep", "directory", None),
                (f"{root}out/销量 #1.csv", "file", len(TEXT.encode())),
            ]
            assert get(f"/files/{root}out/销量 %231.csv").content == TEXT.encode()
        text = get("/api/contents/out%2F销量 %231.csv").json()
        assert (text["format"], text["mimetype"], text["content"]) == ("text", "text/csv", TEXT)
        binary = get("/api/contents/out/deep/a.bin").json()
        assert base64.b64decode(binary["content"], validate=True) == bytes(range(256)) * 1000
        assert (
            get("/api/contents/page.html", format="base64").json()["format"] == binary["format"] == "base64"
        )
        assert get("/api/contents/page.html", content=0).json()["content"] is None
        assert is_inert(get("/files/page.html", headers={"Accept": "text/html"}))
        assert "page.html" in [each["path"] for each in get("/api/contents").json()["content"]]
        for query in {"format": "text"}, {"type": "directory"}, {"type": "notebook"}:
            assert refusal(get("/api/contents/out/deep/a.bin", **query)) == (400, "bad_request")
        assert refusal(get("/api/contents/none")) == refusal(get("/files/none")) == (404, "no_such_file")
        with new_kernel(linking) as second:
            assert "several kernels" in get("/files/page.html").json()["message"]
            assert {each["path"] for each in get("/api/contents").json()["content"]} == {kernel.id, second.id}
            assert get(f"/files/{second.id}/page.html").status_code == 404


def test_strangers_web_pages_other_tokens_and_the_servers_things(linking, get, tmp_path):
    (canary := tmp_path / "canary").write_text("the host's")
    bob = linking.tokens["bob"]
    with new_kernel(linking) as kernel:
        kernel.run(f"import os; open('mine', 'w').write('ann'); os.symlink({str(tmp_path)!r}, 'out')")
        for route in "/files", "/api/contents":
            mine = f"{route}/{kernel.id}/mine"
            assert refusal(get(mine, None)) == refusal(get(mine, "wrong")) == (401, "token")
            for headers in {"Origin": "https://evil.example"}, {"Host": "evil.example"}:
                assert refusal(get(mine, headers=headers)) == (403, "forbidden")
            never_was = get(f"{route}/00000000-0000-0000-0000-000000000000/mine", bob)
            assert get(mine, bob).text == never_was.text and never_was.status_code == 404
            assert get(f"{route}/mine", bob).status_code == 404
            for path in "out/canary", f"{kernel.id}/{canary}", "..%2F" * 9 + str(canary)[1:], "mine%00":
                assert refusal(get(f"{route}/{path}"))[0] in (400, 409), path
            assert "ann" in get(mine).text
            line = json.loads(linking.audit.read_text().splitlines()[-1])
            assert (line["tool"], line["input"], line["session"]) == ("download", "mine", kernel.id)
        assert get("/api/contents", bob).json()["content"] == []
    assert linking.token not in linking.log() + linking.audit.read_text()


def test_a_link_outlasts_its_kernel_and_opens_only_its_own_file(linking, get, strict):
    with new_kernel(linking) as kernel:
        links = links_in(kernel.run(WRITES + "!cp page.html copy.html\n1 / 0"))
        assert not links_in(kernel.run("import PIL.Image; PIL.Image.new('L', (1, 1)).show()"))
    assert links.keys() == {"out/销量 #1.csv", "out/deep/a.bin", "page.html", "copy.html"}
    assert get(links["out/销量 #1.csv"], None).content == TEXT.encode()
    page = links["page.html"]
    assert is_inert(get(page, None)) and linking.token not in page
    line = json.loads(linking.audit.read_text().splitlines()[-1])
    assert (line["tool"], line["input"], line["token_name"]) == ("link", "page.html", "ann")
    assert page.split("/")[2] not in linking.log() + linking.audit.read_text()
    assert get(page.replace("page.html", "a.bin"), None).text == "<script>1</script>"
    assert refusal(get(f"/links/{'0' * 32}/page.html", None)) == (404, "no_such_file")
    assert get(page, None, {"Host": "files.example"}).is_success
    assert refusal(get(page, None, {"Host": "evil.example"})) == (403, "forbidden")
    assert get("/links/..%2Fapi%2Fkernels", None).status_code == 404
    assert refusal(get(strict.url + page, None)) == (401, "token")  # a server without the flag
    with new_kernel(strict) as kernel:
        assert not kernel.run("open('a', 'w').close()").all("display_data")


def test_links_are_bounded_and_end_with_their_token_as_its_programs_do(linking, get):
    with new_kernel(linking) as kernel:
        too_large = kernel.run("open('a', 'wb').write(bytes(3 << 20))")
        assert not links_in(too_large) and "larger than 2 MB" in too_large.text("stderr")
        links = [links_in(kernel.run(f"open('a', 'wb').write(b'{n}' * 1_500_000)"))["a"] for n in range(3)]
        assert [get(link, None).status_code for link in links] == [404, 200, 200]
        assert get(links[1], None).content == b"1" * 1_500_000
        many = kernel.run("for n in range(22): open(str(n), 'w').close()")
        assert len(links_in(many)) == 20 and "have none" in many.text("stderr")
    assert get(links[2], None).is_success and list(linking.folder.glob("sandcell-store-*/links/*"))
    program = {"language": "python", "code": "import time; time.sleep(25)", "run_timeout": 30}
    with ThreadPoolExecutor() as threads, Http(linking) as client:
        running = threads.submit(client.post, f"{linking.url}/run_code", json=program)
        assert eventually(lambda: '"started"' in linking.audit.read_text())
        (linking.folder / "tokens").write_text(f"ann another-0123456789abcdef\nbob {linking.tokens['bob']}\n")
        linking.process.send_signal(signal.SIGHUP)
        assert isinstance(running.exception(), httpx.TransportError)
    assert eventually(lambda: '"started"' not in linking.audit.read_text())
    assert eventually(lambda: not list(linking.folder.glob("sandcell-store-*/links/*")))
    assert httpx.get(linking.url + links[2], trust_env=False, verify=False).status_code == 404
