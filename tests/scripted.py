"""Models that say what a test tells them to: one in this process, one behind real HTTP on loopback.

A script is a list of replies. Each is a string, `call(...)`, a `Reply`, or a function that is given the
request's messages and returns one of those. The server also takes a `Fault`.
"""

import json
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.output_parsers.openai_tools import make_invalid_tool_call, parse_tool_call
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import Field


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # (name, arguments as a dict or as raw text)
    finish: str | None = "stop"  # None: the stream just ends
    reasoning: str = ""
    delay: float = 0  # seconds before the server answers
    prompt_tokens: int = 0  # what the server reports, in place of its own count

    def tool_calls(self):
        return [
            {
                "id": f"call_{uuid.uuid4().hex[:8]}",
                "type": "function",
                "function": {
                    "name": name,
                    "arguments": given if isinstance(given, str) else json.dumps(given),
                },
            }
            for name, given in self.calls
        ]

    def pieces(self):
        return [self.text[start : start + 4] for start in range(0, len(self.text), 4)]


@dataclass
class Fault:
    status: int
    message: str = "scripted fault"


def call(tool, /, **arguments):
    """A native tool call: call("python", code="1 + 1")."""
    return Reply(calls=[(tool, arguments)], finish="tool_calls")


def _next(script, messages):
    reply = script.pop(0) if script else Fault(400, "the script has no reply left")
    reply = reply(messages) if callable(reply) else reply
    return Reply(reply) if isinstance(reply, str) else reply


class ScriptedModel(BaseChatModel):
    """ScriptedModel([...]). `seen` holds the messages of each request. `native=False` has no bind_tools."""

    script: list[Any]
    native: bool = True
    seen: list[Any] = Field(default_factory=list)

    def __init__(self, script=(), **fields):
        super().__init__(script=list(script), **fields)

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **kwargs):
        if not self.native:
            raise NotImplementedError
        return self

    def _reply(self, messages):
        self.seen.append(messages)
        reply = _next(self.script, messages)
        assert isinstance(reply, Reply), reply.message
        return reply

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        reply = self._reply(messages)
        message = AIMessage(reply.text, response_metadata={"finish_reason": reply.finish})
        for raw in reply.tool_calls():
            try:
                message.tool_calls.append({**parse_tool_call(raw), "type": "tool_call"})
            except ValueError as error:
                message.invalid_tool_calls.append(make_invalid_tool_call(raw, str(error)))
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        reply = self._reply(messages)
        for piece in reply.pieces():
            yield ChatGenerationChunk(message=AIMessageChunk(piece))
        chunks = [
            {
                "index": index,
                "id": raw["id"],
                "name": raw["function"]["name"],
                "args": raw["function"]["arguments"],
            }
            for index, raw in enumerate(reply.tool_calls())
        ]
        last = AIMessageChunk("", tool_call_chunks=chunks, response_metadata={"finish_reason": reply.finish})
        yield ChatGenerationChunk(message=last)


class BackgroundServer(ThreadingHTTPServer):
    """Serves from a thread, for the length of a `with` block."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class ScriptedServer(BackgroundServer):
    """`with ScriptedServer([...]) as server`: an OpenAI-compatible endpoint at `server.url`.

    `requests` holds each JSON body, with its "path" and "authorization" added. `env` points Sandcell at it.
    `tools="reject"` answers 400 to a request with tools. `tools="drop"` and `tools="count"` report token
    counts that leave the tools out or take them in, and answer one-token requests outside the script.
    """

    daemon_threads = True

    def __init__(self, script=(), tools="accept"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.tools, self.requests = list(script), tools, []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.env = {
            "OPENAI_API_BASE": self.url,
            "OPENAI_API_KEY": "sk-scripted",
            "OPENAI_MODEL_NAME": "scripted",
        }

    def handle_error(self, request, client_address):
        """A client that hangs up is part of several tests."""


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append({**body, "path": self.path, "authorization": self.headers["Authorization"]})
        counts = server.tools in ("drop", "count")
        if server.tools == "reject" and body.get("tools"):
            reply = Fault(400, f"{body['model']} does not support tools")
        elif counts and body.get("max_tokens") == 1:
            reply = Reply("I", finish="length")
        else:
            reply = _next(server.script, body["messages"])
        if isinstance(reply, Fault):
            return self._send(
                reply.status, "application/json", json.dumps({"error": {"message": reply.message}})
            )
        time.sleep(reply.delay)

        read = len(json.dumps([body["messages"], server.tools == "count" and body.get("tools", False)])) // 4
        usage = {"prompt_tokens": reply.prompt_tokens or (read if counts else 1), "completion_tokens": 1}
        head = {"id": f"reply-{uuid.uuid4().hex}", "created": 0, "model": body["model"]}
        first = {"role": "assistant", **({"reasoning_content": reply.reasoning} if reply.reasoning else {})}
        if not body.get("stream"):
            message = {**first, "content": reply.text, "tool_calls": reply.tool_calls() or None}
            choice = {"index": 0, "message": message, "finish_reason": reply.finish}
            return self._send(
                200, "application/json", json.dumps({**head, "choices": [choice], "usage": usage})
            )
        deltas = [first, *({"content": piece} for piece in reply.pieces())]
        deltas += [{"tool_calls": [{"index": index, **raw}]} for index, raw in enumerate(reply.tool_calls())]
        chunks = [{**head, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        if reply.finish:
            ending = {"index": 0, "delta": {}, "finish_reason": reply.finish}
            chunks.append({**head, "choices": [ending], "usage": usage})
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        self._send(200, "text/event-stream", events + "data: [DONE]\n\n" * bool(reply.finish))

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())
