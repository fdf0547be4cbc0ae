"""Jupyter's kernel API with real clients, unchanged."""

import json
import os
import socket
import subprocess
import sys
import types
import uuid

import aiohttp
import httpx
import pytest
import websockets
from jupyter_kernel_client import JupyterKernelClient
from jupyter_server.services.kernels.connection import base as framing
from kernels import Channels, api
from support import eventually


def test_jupyter_kernel_client(server):
    with JupyterKernelClient(server_url=server.url, token=server.token) as kernel:
        name = kernel.id
        assert kernel.kernel_info["language_info"]["name"] == "python"
        reply = kernel.execute("x = '北京'; print(x); 6 * 7")
        assert (reply["status"], reply["execution_count"]) == ("ok", 1)
        assert [each.get("text") or each["data"] for each in reply["outputs"]] == [
            "北京\n",
            {"text/plain": "42"},
        ]
        kernel.interrupt()
        kernel.restart()
        assert kernel.execute("x")["outputs"][0]["ename"] == "NameError"
    assert api(server, "GET", f"/{name}").status_code == 404


@pytest.mark.parametrize("protocol", ["v1.kernel.websocket.jupyter.org", None])
def test_the_binary_framings_are_jupyter_servers(server, protocol):
    header = {"msg_id": "m", "msg_type": "execute_request"}
    request = {"header": header, "parent_header": {}, "metadata": {}, "content": {"code": "'北京'"}}
    name = api(server, "POST").json()["id"]
    with Channels(server, name, subprotocols=protocol and [protocol]) as kernel:
        assert kernel.socket.subprotocol == protocol
        if protocol:
            kernel.socket.send(
                framing.serialize_msg_to_ws_v1(request, "shell", lambda part: json.dumps(part).encode())
            )
            *_, (channel, parts) = (
                framing.deserialize_msg_from_ws_v1(kernel.socket.recv(30)) for _ in range(3)
            )
            _, parent, _, content = map(json.loads, parts)
            assert (channel, parent, content["data"]) == ("iopub", header, {"text/plain": "'北京'"})
        else:
            kernel.socket.send(framing.serialize_binary_message(request | {"buffers": [b"\xff"]}))
            assert kernel.until("m").value == "'北京'"
    api(server, "DELETE", f"/{name}")


@pytest.fixture
def gateway(server, tmp_path):
    """What JupyterLab runs on, with its kernels at our server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    front = types.SimpleNamespace(port=port, url=f"http://127.0.0.1:{port}", token=uuid.uuid4().hex)
    command = [sys.executable, "-m", "jupyter_server", "--allow-root", "--ip=127.0.0.1", f"--port={port}"]
    settings = {
        "HOME": str(tmp_path),
        "JUPYTER_TOKEN": front.token,
        "JUPYTER_GATEWAY_AUTH_TOKEN": server.token,
    }
    process = subprocess.Popen(
        [*command, "--ServerApp.port_retries=0", "--gateway-url", server.url],
        env=os.environ | settings,
        cwd=tmp_path,
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        assert eventually(listens, 90)
        yield front
    finally:
        process.terminate()
        process.wait(30)


def test_jupyter_server_in_gateway_mode(server, gateway):
    with httpx.Client(base_url=gateway.url, params={"token": gateway.token}, timeout=60) as lab:
        specs = lab.get("/api/kernelspecs").json()
        assert specs["kernelspecs"][specs["default"]]["spec"]["display_name"] == "Python 3 (Sandcell)"
        notebook = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": specs["default"]}}
        session = lab.post("/api/sessions", json=notebook).json()
        name = session["kernel"]["id"]
        assert [each["id"] for each in lab.get("/api/kernels").json()] == [name]

        with Channels(gateway, name, "tab") as kernel:
            assert kernel.ask("kernel_info")["implementation"] == "sandcell"
            kernel.until(running := kernel.start("x = 1; print(x); import time; time.sleep(50)"), "stream")
            assert lab.post(f"/api/kernels/{name}/interrupt").status_code == 204
            assert kernel.until(running).reply["ename"] == "KeyboardInterrupt"
            assert kernel.run("x").value == "1"
            assert lab.post(f"/api/kernels/{name}/restart").status_code == 200
        with Channels(gateway, name, "tab") as kernel:
            assert kernel.run("x").reply["ename"] == "NameError"
        assert lab.delete(f"/api/sessions/{session['id']}").status_code == 204
    assert api(server, "GET", f"/{name}").status_code == 404


async def test_open_webuis_exchange(server):
    """As its code interpreter does in 0.12: the token in the query, no body, no session id, and an empty date."""
    code = "import sys, PIL.Image; print('out'); print('err', file=sys.stderr); PIL.Image.new('L', (1, 1)).show(); 1 / 0"
    header = {
        "msg_id": "m",
        "msg_type": "execute_request",
        "username": "user",
        "session": "s",
        "date": "",
        "version": "5.3",
    }
    content = {
        "code": code,
        "silent": False,
        "store_history": True,
        "user_expressions": {},
        "allow_stdin": False,
        "stop_on_error": True,
    }
    query, heard = {"token": server.token}, {}
    async with aiohttp.ClientSession(base_url=f"{server.url}/", raise_for_status=True) as http:
        name = (await (await http.post("api/kernels", params=query)).json())["id"]
        address = f"ws://127.0.0.1:{server.port}/api/kernels/{name}/channels?token={server.token}"
        async with websockets.connect(address) as channels:
            await channels.send(
                json.dumps(
                    {
                        "header": header,
                        "parent_header": {},
                        "metadata": {},
                        "content": content,
                        "channel": "shell",
                    }
                )
            )
            while heard.get("status") != {"execution_state": "idle"}:
                message = json.loads(await channels.recv())
                assert message["parent_header"]["msg_id"] == "m"
                kind, said = message["msg_type"], message["content"]
                heard |= (
                    {said["name"]: heard.get(said["name"], "") + said["text"]}
                    if kind == "stream"
                    else {kind: said}
                )
        await http.delete(f"api/kernels/{name}", params=query)
    assert (heard["stdout"], heard["stderr"]) == ("out\n", "err\n")
    assert heard["display_data"]["data"]["image/png"].startswith("iVBOR")
    assert "\n".join(heard["error"]["traceback"]).endswith("ZeroDivisionError: division by zero")
    assert server.token not in server.log()
