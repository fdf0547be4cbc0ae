"""Serves the embedded model's 8-bit weights to the benchmark: `python serve.py FOLDER`. Needs PyTorch.

On a CPU, CTranslate2 reads all weights for each token of each reply, and a conversation again at each step.
This decodes many conversations at once, greedily, and computes each prefix once. It is no general server.
"""

import argparse
import itertools
import json
import queue
import struct
import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

LAYERS, HEADS, WIDTH, ROPE_BASE, CONTEXT = 24, 32, 64, 130_000, 8192  # SmolLM2-1.7B's config.json
DEFAULT_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"  # its chat template's
START, END = 1, 2
TOKENS_A_STEP = 160
attend_causally = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@dataclass(eq=False)
class Memory:
    """The keys and values of `tokens`, which follow those of `prefix`."""

    prefix: "Memory | None" = None
    tokens: list[int] = field(default_factory=list)
    cache: Any = torch.zeros(LAYERS, 2, 1, HEADS, 0, WIDTH, dtype=torch.bfloat16)  # noqa: RUF009

    def keep(self, wanted: list[int]) -> list[int]:
        """Keeps what `wanted` starts with, and returns the rest of it."""
        same = itertools.takewhile(
            lambda pair: pair[0] == pair[1], zip(self.tokens, wanted[:-1], strict=False)
        )
        self.tokens = [token for token, _ in same]
        self.make_room(len(wanted))
        return wanted[len(self.tokens) :]

    def make_room(self, size: int) -> None:
        if size > self.cache.shape[-2]:
            self.cache = torch.nn.functional.pad(
                self.cache, (0, 0, 0, -(-size // 96) * 96 - self.cache.shape[-2])
            )


def attend(query: Any, cache: Any, known: int) -> tuple[Any, Any]:
    """Attention to the first `known` tokens, and the logarithm of the softmax's denominator.

    Faster here than PyTorch's kernel. It multiplies all of the cache, because a slice would be copied.
    """
    group = 4 if query.shape[-2] > 4 else HEADS  # so that the scores stay in the processor's cache
    seen, weight = [], []
    for own, keys, values in zip(*(each[0].split(group) for each in (query / 8, *cache)), strict=True):
        scores = own @ keys.mT
        scores[..., known:] = -torch.inf
        shares = scores.softmax(-1)
        seen.append(shares @ values)
        weight.append(scores[..., 0].float() - shares[..., 0].float().clamp(min=1e-37).log())
    return torch.cat(seen)[None].float(), torch.cat(weight)[None]


class Model:
    def __init__(self, folder: Path) -> None:
        weights = _read_weights(folder / "model.bin")
        self.embeddings = weights["embeddings/weight"], weights["embeddings/weight_scale"]
        self.packed = {}
        for name in [name for name in weights if name.endswith("/weight") and name != "embeddings/weight"]:
            packed = torch.ops.onednn.qlinear_prepack(weights[name], [TOKENS_A_STEP, weights[name].shape[1]])
            self.packed[name.removesuffix("/weight")] = packed, 1 / weights[f"{name}_scale"]
            del weights[name]
        angles = torch.outer(torch.arange(CONTEXT), ROPE_BASE ** (-torch.arange(0, WIDTH, 2) / WIDTH))
        self.cos, self.sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)

    def linear(self, x: Any, *names: str) -> list[Any]:
        scale = x.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        rounded, zero = (x / scale).add_(128.5).to(torch.uint8), torch.zeros(1, dtype=torch.int64)
        rest = zero, None, 1.0, 0, torch.float32, "none", [], ""
        multiply = torch.ops.onednn.qlinear_pointwise
        return [multiply(rounded, 1.0, 128, *self.packed[name], *rest).mul_(scale) for name in names]

    def step(self, batch: list[tuple[Memory, list[int]]]) -> list[int]:
        """Adds the tokens to each memory, and returns the likeliest token after each."""
        ids: list[int] = []
        places: list[int] = []
        spans, sharing = [], dict[Memory, list[int]]()
        for memory, tokens in batch:
            memory.make_room(len(memory.tokens) + len(tokens))
            spans.append(slice(len(ids), len(ids) + len(tokens)))
            first = len(memory.tokens) + (len(memory.prefix.tokens) if memory.prefix else 0)
            if memory.prefix:
                sharing.setdefault(memory.prefix, []).extend(range(len(ids), len(ids) + len(tokens)))
            ids += tokens
            places += range(first, first + len(tokens))
        x = self.embeddings[0][ids] / self.embeddings[1][ids, None]
        cos, sin = self.cos[places], self.sin[places]
        for layer in range(LAYERS):
            at = f"layer_{layer}"
            (fused,) = self.linear(_normed(x), f"{at}/self_attention/linear_0")
            qkv = fused.view(-1, 3, 1, HEADS, WIDTH).permute(1, 2, 3, 0, 4)
            qkv[:2] = qkv[:2] * cos + qkv[:2].roll(WIDTH // 2, -1) * sin
            qkv = qkv.bfloat16()
            seen, weight = torch.empty(qkv[0].shape), torch.empty(qkv[0].shape[:-1])
            earlier: list[tuple[Any, Any, int]] = [
                (rows, prefix.cache[layer], len(prefix.tokens)) for prefix, rows in sharing.items()
            ]
            for (memory, tokens), span in zip(batch, spans, strict=True):
                cache, known = memory.cache[layer], len(memory.tokens)
                cache[..., known : known + len(tokens), :] = qkv[1:, :, :, span]
                query = qkv[0, :, :, span]
                if len(tokens) == 1:
                    seen[:, :, span], weight[:, :, span] = attend(query, cache, known + 1)
                    continue
                own = qkv[1:, :, :, span]
                seen[:, :, span], weight[:, :, span] = attend_causally(query, *own, is_causal=True)
                if known:
                    earlier.append((span, cache, known))
            for rows, cache, known in earlier:
                more, its_weight = attend(qkv[0][:, :, rows], cache, known)
                share = torch.sigmoid(its_weight - weight[:, :, rows])[..., None]
                seen[:, :, rows] = seen[:, :, rows].lerp(more, share)
                weight[:, :, rows] = weight[:, :, rows].logaddexp(its_weight)
            x += self.linear(seen[0].transpose(0, 1).flatten(1), f"{at}/self_attention/linear_1")[0]
            gate, up = self.linear(_normed(x), f"{at}/ffn/linear_0", f"{at}/ffn/linear_0_noact")
            x += self.linear(torch.nn.functional.silu(gate, inplace=True).mul_(up), f"{at}/ffn/linear_1")[0]
        for memory, tokens in batch:
            memory.tokens += tokens
        return self.linear(_normed(x[[span.stop - 1 for span in spans]]), "projection")[0].argmax(1).tolist()


def _normed(x: Any) -> Any:
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-5)  # the gains are in the next weights


def _read_weights(path: Path) -> dict[str, Any]:
    """The layout is that of `ctranslate2.specs.ModelSpec._serialize`."""
    with path.open("rb") as file:

        def number(kind: str) -> int:
            return int(struct.unpack(kind, file.read(struct.calcsize(kind)))[0])

        number("I"), file.read(number("H")), number("I")
        weights = {}
        for _ in range(number("I")):
            name = file.read(number("H"))[:-1].decode().removeprefix("decoder/")
            shape, kind = [number("I") for _ in range(number("B"))], number("B")
            data = bytearray(file.read(number("I")))
            if "/weight" in name:
                weights[name] = torch.frombuffer(data, dtype=(torch.float32, torch.int8)[kind]).view(shape)
    return weights


@dataclass(eq=False)
class Job:
    body: dict[str, Any]
    done: Future[dict[str, Any]] = field(default_factory=Future)
    memory: Memory = field(default_factory=Memory)
    unread: list[int] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    prompt_tokens: int = 0


class Scheduler:
    def __init__(self, folder: Path, conversations: int) -> None:
        self.model, self.tokenizer = Model(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer.encode_special_tokens = True
        self.waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
        self.conversations = conversations
        self.memories: OrderedDict[str, Memory] = OrderedDict()
        self.prefixes: OrderedDict[tuple[int, ...], Memory] = OrderedDict()

    def admit(self, job: Job, active: list[Job]) -> None:
        """`user` names the conversation. What stands before its first question is shared with others."""
        messages = [(message["role"], message["content"]) for message in job.body["messages"]]
        messages = [("system", DEFAULT_SYSTEM)] * (messages[0][0] != "system") + messages
        (newline,) = self.tokenizer.encode("\n").ids
        turns = [[START, *self.tokenizer.encode(f"{r}\n{text}").ids, END, newline] for r, text in messages]
        prompt = [
            *(token for turn in turns for token in turn),
            START,
            *self.tokenizer.encode("assistant\n").ids,
        ]
        if len(prompt) + job.body["max_tokens"] > CONTEXT:
            raise ValueError("The request exceeds the context length.")
        memory = self.memories.pop(job.body["user"], None)
        known = [tokens for tokens in self.prefixes if tuple(prompt[: len(tokens)]) == tokens]
        opening = [token for turn in turns[: 1 if memory else -1] for token in turn]
        prefix = self.prefix(list(max(known, key=len, default=opening)))
        memory = memory if memory and memory.prefix is prefix else Memory(prefix)
        self.memories[job.body["user"]] = job.memory = memory
        busy = {each.memory for each in active} | {memory}
        idle = [name for name, each in self.memories.items() if each not in busy]
        for name in idle[: max(len(self.memories) - self.conversations, 0)]:
            del self.memories[name]
        job.prompt_tokens = len(prompt)
        job.unread = memory.keep(prompt[len(memory.prefix.tokens) :])

    def prefix(self, tokens: list[int]) -> Memory:
        if not (memory := self.prefixes.pop(tuple(tokens), None)):
            memory = Memory()
            unread = memory.keep(tokens)
            for start in range(0, len(unread), TOKENS_A_STEP):
                self.model.step([(memory, unread[start : start + TOKENS_A_STEP])])
        self.prefixes[tuple(tokens)] = memory
        if len(self.prefixes) > 3:
            self.prefixes.popitem(last=False)
        return memory

    def advance(self, job: Job, token: int) -> None:
        job.written.append(token)
        text = self.tokenizer.decode(job.written)
        stops = [text.index(stop) for stop in job.body.get("stop") or [] if stop in text]
        if not (stops or token == END or len(job.written) >= job.body["max_tokens"]):
            job.unread = [token]
            return
        if job.body["user"] in self.memories:
            self.memories.move_to_end(job.body["user"])
        message = {"role": "assistant", "content": text[: min(stops, default=None)]}
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "stop" if stops or token == END else "length",
        }
        usage = {"prompt_tokens": job.prompt_tokens, "completion_tokens": len(job.written)}
        job.done.set_result({"choices": [choice], "usage": usage | {"total_tokens": sum(usage.values())}})

    @torch.inference_mode()
    def run(self) -> None:
        active: list[Job] = []
        while True:
            while not active or not self.waiting.empty():
                try:
                    self.admit(job := self.waiting.get(), active)
                    active.append(job)
                except (ValueError, KeyError) as error:
                    job.done.set_result({"error": {"message": repr(error)}})
            room, batch = TOKENS_A_STEP, {}
            for job in sorted(active, key=lambda job: not job.written):  # those that write go first
                if room:
                    batch[job], job.unread = job.unread[:room], job.unread[room:]
                    room -= len(batch[job])
            tokens = self.model.step([(job.memory, tokens) for job, tokens in batch.items()])
            for job, token in zip(batch, tokens, strict=True):
                if not job.unread:
                    self.advance(job, token)
            active = [job for job in active if not job.done.done()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the converted model, in the Hugging Face cache")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--conversations", type=int, default=20, help="how many stay in memory")
    options = parser.parse_args()
    scheduler = Scheduler(options.folder, options.conversations)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            scheduler.waiting.put(
                job := Job(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            reply = job.done.result()
            self.send_response(400 if "error" in reply else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", options.port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    scheduler.run()


if __name__ == "__main__":
    main()
