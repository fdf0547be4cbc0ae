"""A client of Jupyter's kernel API that keeps every message, for tests to look at."""

import json
import socket
import uuid

import httpx
from websockets.sync.client import connect


def api(server, method, path="", token=None, **options):
    headers = {"Authorization": f"token {token or server.token}"}
    return httpx.request(
        method, f"{server.url}/api/kernels{path}", headers=headers, timeout=60, verify=False, **options
    )


class Answer(list):
    """The messages about one request."""

    @property
    def kinds(self):
        return [message["content"].get("execution_state", message["msg_type"]) for message in self]

    def all(self, kind):
        return [message["content"] for message in self if message["msg_type"] == kind]

    def text(self, name="stdout"):
        return "".join(content["text"] for content in self.all("stream") if content["name"] == name)

    @property
    def reply(self):
        (reply,) = (m["content"] for m in self if m["channel"] != "iopub")
        return reply

    @property
    def value(self):
        (result,) = self.all("execute_result")
        return result["data"]["text/plain"]


class Channels:
    def __init__(self, server, kernel_id, session_id="", **options):
        self.server, self.id, self.heard = server, kernel_id, []
        query = f"?token={server.token}" + f"&session_id={session_id}" * bool(session_id)
        self.socket = connect(
            f"ws://127.0.0.1:{server.port}/api/kernels/{kernel_id}/channels{query}", max_size=None, **options
        ).__enter__()

    def send(self, kind, channel="shell", msg_id=None, **content):
        header = {"msg_id": msg_id or uuid.uuid4().hex, "msg_type": kind, "session": "test", "version": "5.3"}
        self.socket.send(json.dumps({"header": header, "content": content, "channel": channel}))
        return header["msg_id"]

    def start(self, code, **content):
        return self.send("execute_request", code=code, **content)

    def until(self, msg_id, kind="idle"):
        while (
            kind
            not in (
                answer := Answer(m for m in self.heard if m["parent_header"].get("msg_id") == msg_id)
            ).kinds
        ):
            self.heard.append(json.loads(self.socket.recv(60)))
        return answer

    def run(self, code, **content):
        return self.until(self.start(code, **content))

    def ask(self, kind, **content):
        return self.until(self.send(f"{kind}_request", **content)).reply

    def drop(self):
        """With no goodbye."""
        self.socket.socket.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()
