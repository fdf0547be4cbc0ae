"""Loopback servers that speak each provider's wire format, for its real client package to talk to.

A script holds `Say`s, `Fault`s, ready `Raw` replies, and functions from a request to one of those.
"""

import json
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler

from scripted import BackgroundServer, Fault

SIGNATURE = "c2lnbmVk"


@dataclass
class Say:
    text: str = ""
    code: str = ""  # a call of the python tool
    thought: str = ""  # with SIGNATURE, where the provider signs
    ending: str = "whole"  # a stream may also "break" off before its last event, or "fail" there


@dataclass
class Raw:
    body: dict | list  # a list is streamed


def completion_chunks(*deltas, finish="tool_calls"):
    choices = [{"index": 0, "delta": delta} for delta in deltas]
    choices += [{"index": 0, "delta": {}, "finish_reason": finish}]
    return [{"id": "r", "model": "m", "choices": [choice]} for choice in choices]


def completion(message, finish="tool_calls"):
    choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
    return {"id": "r", "model": "m", "choices": [choice]}


def _chat(say, stream, request):
    model, message = request.get("model", ""), {"content": say.text}
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "python", "arguments": json.dumps({"code": say.code})},
    }
    if say.thought and "gemini" in model:
        call["extra_content"] = {"google": {"thought_signature": SIGNATURE}}
    elif say.thought:
        message["reasoning" if "oss" in model else "reasoning_content"] = say.thought
    calls, finish = ({"tool_calls": [call]}, "tool_calls") if say.code else ({}, "stop")
    if not stream:
        return completion(message | calls, finish), None
    halves = ({k: v[:3] for k, v in message.items()}, {k: v[3:] for k, v in message.items()})
    return completion_chunks(*halves, calls, finish=finish), {"error": {"message": "boom"}}


def _responses(say, stream, request):
    items = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE}] * bool(
        say.thought
    )
    if say.code:
        arguments = json.dumps({"code": say.code})
        items.append(
            {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "python", "arguments": arguments}
        )
    else:
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        items.append({"type": "message", "id": "msg_1", "role": "assistant", "content": content})
    whole = {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": 0,
        "model": "m",
        "status": "completed",
        "output": items,
    }
    whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    if not stream:
        return whole, None
    events = [{"type": "response.created", "response": whole | {"status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0}
        blank = {key: type(value)() for key, value in item.items() if key in ("arguments", "content")}
        begun = {key: value for key, value in (item | blank).items() if key != "encrypted_content"}
        events.append({"type": "response.output_item.added", "item": begun, **at})
        if item["type"] == "function_call":
            events.append(
                {"type": "response.function_call_arguments.delta", "delta": item["arguments"], **at}
            )
        elif item["type"] == "message":
            events.append({"type": "response.output_text.delta", "delta": say.text, **at})
        events.append({"type": "response.output_item.done", "item": item, **at})
    failure = {"type": "error", "code": "server_error", "message": "boom"}
    return [*events, {"type": "response.completed", "response": whole}], failure


def _anthropic(say, stream, request):
    blocks = [{"type": "thinking", "thinking": say.thought, "signature": SIGNATURE}] * bool(say.thought)
    call = {"type": "tool_use", "id": "toolu_1", "name": "python", "input": {"code": say.code}}
    blocks.append(call if say.code else {"type": "text", "text": say.text})
    usage, ending = (
        {"input_tokens": 1, "output_tokens": 1},
        {"stop_reason": "tool_use" if say.code else "end_turn"},
    )
    head = {
        "id": f"msg_{uuid.uuid4().hex}",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "usage": usage,
    }
    if not stream:
        return {**head, **ending, "content": blocks}, None
    events = [{"type": "message_start", "message": {**head, "content": []}}]
    for index, block in enumerate(blocks):
        streamed = [key for key in ("thinking", "signature", "text", "input") if key in block]
        blank = block | {key: type(block[key])() for key in streamed}
        events.append({"type": "content_block_start", "index": index, "content_block": blank})
        for key in streamed:
            delta = {"type": f"{key}_delta", key: block[key]}
            if key == "input":
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block[key])}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "boom"}}
    return [*events, {"type": "message_delta", "delta": ending, "usage": usage}], failure


def _gemini(say, stream, request):
    part = (
        {"functionCall": {"name": "python", "args": {"code": say.code}}} if say.code else {"text": say.text}
    )
    content = {"role": "model", "parts": [part | ({"thoughtSignature": SIGNATURE} if say.thought else {})]}
    if not stream:
        return {"candidates": [{"content": content, "finishReason": "STOP"}]}, None
    last = {"content": {"role": "model", "parts": [{"text": ""}]}, "finishReason": "STOP"}
    failure = {"error": {"code": 500, "message": "boom", "status": "INTERNAL"}}
    return [{"candidates": [{"content": content}]}, {"candidates": [last]}], failure


def _ollama(say, stream, request):
    calls = [{"function": {"name": "python", "arguments": {"code": say.code}}}] * bool(say.code)
    messages = [{"thinking": say.thought}, {"content": say.text, "tool_calls": calls}, {}]
    parts = [
        {"model": "m", "message": {"role": "assistant", "content": "", **each}, "done": False}
        for each in messages
    ]
    parts[-1] |= {"done": True, "done_reason": "stop", "prompt_eval_count": 1, "eval_count": 1}
    return parts, {"error": "boom"}


_FORMATS = {
    "/chat/completions": _chat,
    "/responses": _responses,
    "/messages": _anthropic,
    "enerateContent": _gemini,
    "/api/chat": _ollama,
}


class WireServer(BackgroundServer):
    """`requests` holds each JSON body, with its "path" and "headers" added."""

    daemon_threads = True

    def __init__(self, script=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests = list(script), []
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request |= {"path": self.path, "headers": dict(self.headers)}
        self.server.requests.append(request)
        encode = next(each for ending, each in _FORMATS.items() if ending in self.path)
        reply = (
            self.server.script.pop(0) if self.server.script else Fault(400, "the script has no reply left")
        )
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, Fault):
            error = reply.message if encode is _ollama else {"code": reply.status, "message": reply.message}
            return self._send(reply.status, "application/json", json.dumps({"error": error}))
        if isinstance(reply, Raw):
            body = reply.body
        else:
            body, failure = encode(reply, request.get("stream") or ":stream" in self.path, request)
            if reply.ending != "whole":
                body[-1:] = [failure] * (reply.ending == "fail")
        if isinstance(body, dict):
            return self._send(200, "application/json", json.dumps(body))
        if encode is _ollama:
            return self._send(200, "application/x-ndjson", "".join(f"{json.dumps(part)}\n" for part in body))
        names = [f"event: {event['type']}\n" if "type" in event else "" for event in body]
        events = (f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, body, strict=True))
        self._send(200, "text/event-stream", "".join(events))

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())
