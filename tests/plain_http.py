"""A client of the server's plain HTTP front."""

import json
import socket

import httpx


class Http(httpx.Client):
    """Its addresses are relative to /v1/sessions/."""

    def __init__(self, server, token=None):
        headers = {"Authorization": f"Bearer {token or server.token}"}
        super().__init__(
            base_url=f"{server.url}/v1/sessions/", headers=headers, timeout=60, verify=False, trust_env=False
        )

    def call(self, name, code, key=None, **more):
        return self.post(f"{name}/python", json={"code": code, **more}, headers=keyed(key))

    def value(self, name, code):
        result = self.call(name, code).json()
        assert result.get("status") == "ok", result
        return result["value"]

    def events(self, name, code, key=None):
        """Yields each event's name and data as it comes."""
        headers = {"Accept": "text/event-stream", **keyed(key)}
        with self.stream("POST", f"{name}/python", json={"code": code}, headers=headers) as response:
            assert response.headers["Content-Type"].startswith("text/event-stream"), response.read()
            for line in response.iter_lines():
                if line.startswith("event: "):
                    event = line.removeprefix("event: ")
                elif line.startswith("data: "):
                    yield event, json.loads(line.removeprefix("data: "))

    def page(self, **query):
        return self.get(str(self.base_url).rstrip("/"), params=query).json()

    def delete_all(self):
        for session in self.page(limit=1000)["sessions"]:
            self.delete(session["name"])


def keyed(key):
    return {"Idempotency-Key": key} if key else {}


def refusal(response):
    """Returns the status and the code of an error, which must have the one shape."""
    assert response.headers["Content-Type"] == "application/json", response.text
    assert response.json().keys() == {"reason", "message"}, response.text
    return response.status_code, response.json()["reason"]


def begin_request(server, line, *headers, body=b""):
    """Returns a connection on which just this has been sent, whether or not it is a whole request."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    lines = [f"{line} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {server.token}", *headers, "", ""]
    connection.sendall("\r\n".join(lines).encode() + body)
    return connection
