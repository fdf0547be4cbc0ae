"""Converts SmolLM2 into an ONNX graph with 8-bit weights.

A few channels of this model's hidden state are huge, and 8-bit arithmetic would round their neighbours away.
Rotating the hidden state by a Hadamard matrix spreads them over all channels (as in QuaRot). RMS norm does
not notice a rotation once its gains are moved into the next weights, so the model is the same.
"""

import json
import math
import shutil
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from .weights import Floats, download, read_tensors

_BLOCK = 256  # numbers that share a scale
_PAGE = 65_536  # ONNX Runtime maps a tensor from its file only at such an offset
_MICROSOFT = "com.microsoft"


def convert(repository: str, target: Path) -> None:
    """Writes the graph that `Decoder` runs, with its weights, settings and tokenizer."""
    source = download(repository)
    with (target / "weights.bin").open("wb") as weights:
        model = _Llama(source, _Graph(weights)).model()
    onnx.save(model, target / "model.onnx")
    for name in ("config.json", "tokenizer.json"):
        shutil.copyfile(source / name, target / name)


class _Graph:
    """Collects nodes. Constants go straight into a file, so the model is never whole in memory."""

    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def constant(self, array: NDArray[Any]) -> str:
        tensor = TensorProto(
            name=f"constant{len(self.constants)}",
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        offset = self._weights.seek(-self._weights.tell() % _PAGE, 1)
        place = {"location": Path(self._weights.name).name, "offset": offset, "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self._weights.write(array.tobytes())
        self.constants.append(tensor)
        return tensor.name

    def node(self, operator: str, *inputs: str, more_outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        """Adds a node, and returns the name of its first output."""
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output, *more_outputs], **attributes))
        return output

    def linear(self, value: str, weight: Floats) -> str:
        rows, columns = weight.shape
        block = math.gcd(columns, _BLOCK)
        numbers, scales = _quantized(weight.reshape(rows, -1, block))
        return self.node(
            "MatMulNBits",
            value,
            self.constant(numbers.view(np.uint8) ^ 128),  # its bytes are unsigned, with 128 for zero
            self.constant(scales[..., 0]),
            domain=_MICROSOFT,
            K=columns,
            N=rows,
            bits=8,
            block_size=block,
            accuracy_level=4,  # multiplies in 8 bits too
        )


class _Llama:
    """Lays out the layers of a Llama model, which SmolLM2 is."""

    def __init__(self, source: Path, graph: _Graph) -> None:
        self._config = json.loads((source / "config.json").read_bytes())
        self._tensors = read_tensors(source)
        self._graph = graph
        width = self._config["hidden_size"]
        self._hadamard = np.ones((1, 1), np.float32)
        while len(self._hadamard) < math.gcd(width, _BLOCK):
            self._hadamard = np.kron(np.array([[1, 1], [1, -1]], np.float32) / 2**0.5, self._hadamard)
        self._ones = graph.constant(np.ones(width, np.float32))
        head = width // self._config["num_attention_heads"]
        speeds = self._config["rope_theta"] ** (-np.arange(0, head, 2) / head)
        angles = np.outer(np.arange(self._config["max_position_embeddings"]), speeds)
        self._rotary = [
            graph.constant(table.astype(np.float32)) for table in (np.cos(angles), np.sin(angles))
        ]

    def model(self) -> onnx.ModelProto:
        graph = self._graph
        layers = range(self._config["num_hidden_layers"])
        table = self._tensor("embed_tokens")
        numbers, scales = (
            graph.node("Gather", graph.constant(part), "tokens") for part in _quantized(self._rotated(table))
        )
        state = graph.node("Mul", graph.node("Cast", numbers, to=TensorProto.FLOAT), scales)
        for layer in layers:
            state = graph.node("Add", state, self._attention(state, layer))
            state = graph.node("Add", state, self._feed_forward(state, layer))
        wanted = self._normed(graph.node("Gather", state, "wanted", axis=1))
        graph.nodes.append(helper.make_node("Identity", [self._reads(wanted, "norm", table)], ["logits"]))

        caches = [f"{part}{layer}" for layer in layers for part in ("keys", "values")]
        declared = helper.make_tensor_value_info
        inputs = [
            declared("tokens", TensorProto.INT64, [1, "new"]),
            declared("wanted", TensorProto.INT64, ["wanted"]),  # the new tokens whose logits are given
            declared("last", TensorProto.INT32, [1]),  # the place of the last token
            declared("total", TensorProto.INT32, []),
            *(declared(f"past_{name}", TensorProto.FLOAT, None) for name in caches),
        ]
        outputs = [declared(name, TensorProto.FLOAT, None) for name in ("logits", *caches)]
        return helper.make_model(
            helper.make_graph(graph.nodes, "llama", inputs, outputs, graph.constants),
            opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(_MICROSOFT, 1)],
            ir_version=11,
        )

    def _attention(self, state: str, layer: int) -> str:
        at = f"layers.{layer}"
        fused = np.concatenate([self._tensor(f"{at}.self_attn.{part}_proj") for part in "qkv"])
        queries_keys_values = self._reads(self._normed(state), f"{at}.input_layernorm", fused)
        seen = self._graph.node(
            "GroupQueryAttention",
            *(queries_keys_values, "", "", f"past_keys{layer}", f"past_values{layer}", "last", "total"),
            *self._rotary,
            more_outputs=(f"keys{layer}", f"values{layer}"),
            domain=_MICROSOFT,
            num_heads=self._config["num_attention_heads"],
            kv_num_heads=self._config["num_key_value_heads"],
            do_rotary=1,
        )
        return self._writes(seen, self._tensor(f"{at}.self_attn.o_proj"))

    def _feed_forward(self, state: str, layer: int) -> str:
        at = f"layers.{layer}"
        node = self._graph.node
        normed = self._normed(state)
        gate, up = (
            self._reads(normed, f"{at}.post_attention_layernorm", self._tensor(f"{at}.mlp.{part}_proj"))
            for part in ("gate", "up")
        )
        gated = node("Mul", node("Mul", gate, node("Sigmoid", gate)), up)
        return self._writes(gated, self._tensor(f"{at}.mlp.down_proj"))

    def _normed(self, state: str) -> str:
        return self._graph.node("RMSNormalization", state, self._ones, epsilon=self._config["rms_norm_eps"])

    def _reads(self, normed: str, norm: str, weight: Floats) -> str:
        """Adds a layer that reads the rotated state, with the gains of the norm before it."""
        return self._graph.linear(normed, self._rotated(weight * self._tensor(norm)))

    def _writes(self, value: str, weight: Floats) -> str:
        """Adds a layer whose output is added to the rotated state."""
        return self._graph.linear(value, self._rotated(weight.T).T)

    def _tensor(self, name: str) -> Floats:
        return self._tensors[f"model.{name}.weight"]()

    def _rotated(self, weight: Floats) -> Floats:
        return (weight.reshape(-1, len(self._hadamard)) @ self._hadamard).reshape(weight.shape)


def _quantized(blocks: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Rounds to 8 bits, with one scale for each run along the last axis."""
    scales = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), np.float32(1e-12)) / 127
    return np.rint(blocks / scales).astype(np.int8), scales
