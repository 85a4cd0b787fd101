"""Build ONNX graphs of pre-norm transformers from their weights, in float32 or int8.

Plain int8 quantization is inaccurate for these networks, because a few outlier channels set the scale of all.
As in QuaRot (Ashkboos et al., 2024), the input of each quantized layer is rotated by an orthogonal matrix
whose inverse is folded into the weights. The rotated values are nearly Gaussian, so they need no calibration.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from jaxtyping import Float32, Int8
from safetensors import safe_open

type Tensor = str
"""The name of a value in the graph."""
type Weights = Mapping[str, np.ndarray]

CONTRIB_DOMAIN = "com.microsoft"
CONTRIB_OPERATORS = {"FastGelu", "Gelu", "MatMulIntegerToFloat", "MultiHeadAttention", "QuickGelu"}
ACTIVATION_OPERATORS = {"gelu": "Gelu", "gelu_pytorch_tanh": "FastGelu", "quick_gelu": "QuickGelu"}
MAX_CODE = 127
ZERO_POINT = np.uint8(128)
NORMALIZED_RANGE = 4.5
"""The quantization range of a normalized and rotated state, in standard deviations."""
HADAMARD_SIZE = 64


class Linear(NamedTuple):
    """The affine map `inputs @ weight + bias`."""

    weight: Float32[np.ndarray, "inputs outputs"]
    bias: Float32[np.ndarray, " outputs"]

    @classmethod
    def from_weights(cls, weights: Weights, name: str) -> Linear:
        weight = weights[f"{name}.weight"]
        return cls(weight.T, weights.get(f"{name}.bias", np.zeros(len(weight), np.float32)))

    def transform_outputs(self, matrix: np.ndarray) -> Linear:
        """Return this map followed by `matrix`, which is applied to each block of `len(matrix)` outputs."""
        weight, bias = ((part.reshape(-1, len(matrix)) @ matrix).reshape(part.shape) for part in self)
        return Linear(weight, bias)

    def rotate_inputs(self, rotation: np.ndarray) -> Linear:
        """Return the equivalent map for inputs whose blocks were multiplied by the orthogonal `rotation`."""
        blocks = self.weight.reshape(-1, len(rotation), self.weight.shape[1])
        return Linear((rotation.T @ blocks).reshape(self.weight.shape), self.bias)

    def fold_layer_norm(self, weights: Weights, name: str) -> Linear:
        """Return this map preceded by the scale and shift of the layer normalization `name`."""
        scale, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return Linear(self.weight * scale[:, None], self.bias + shift @ self.weight)


def load_weights(directory: Path, *prefixes: str) -> Weights:
    with safe_open(directory / "model.safetensors", "np") as file:
        names = [name for name in file.offset_keys() if name.startswith(prefixes)]
        return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}


def create_random_rotation(size: int) -> Float32[np.ndarray, "size size"]:
    return np.linalg.qr(np.random.default_rng(0).standard_normal((size, size))).Q.astype(np.float32)


def create_hadamard_rotation(width: int) -> Float32[np.ndarray, "size size"]:
    """Return a Hadamard rotation with random signs, whose size divides `width`."""
    size = math.gcd(width, HADAMARD_SIZE)
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    # SciPy has this matrix, but importing it can deadlock with Numba's import of it in another thread.
    hadamard = (-1.0) ** np.bitwise_count(np.bitwise_and.outer(np.arange(size), np.arange(size)))
    return (hadamard * signs / math.sqrt(size)).astype(np.float32)


def quantize_weight(
    weight: Float32[np.ndarray, "inputs outputs"],
) -> tuple[Int8[np.ndarray, "inputs outputs"], Float32[np.ndarray, " outputs"]]:
    """Return the int8 codes of `weight` and the scale of each column.

    Without VNNI, x86 adds the products of adjacent rows in saturating 16-bit arithmetic. Keeping the sum of
    each pair of codes within 128 prevents saturation, and is more precise than the usual 7-bit range.
    """
    pair_sums = weight[:-1:2] + weight[1::2]
    limits = np.maximum(abs(weight).max(axis=0), abs(pair_sums).max(axis=0))
    scales = np.maximum(limits / MAX_CODE, 1e-12)
    return np.rint(weight / scales).astype(np.int8), scales


class GraphBuilder:
    """Accumulates the nodes and constants of one ONNX graph."""

    def __init__(self, quantized: bool) -> None:
        self.quantized = quantized
        self._inputs: list[onnx.ValueInfoProto] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add_input(self, name: str, dtype: type[np.generic], shape: list[int | str]) -> Tensor:
        element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(onnx.helper.make_tensor_value_info(name, element_type, shape))
        return name

    def _add_constant(self, value: Any) -> Tensor:
        array = np.asarray(value, order="C")
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._constants.append(onnx.numpy_helper.from_array(array, f"constant_{len(self._constants)}"))
        return self._constants[-1].name

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> Tensor:
        """Append `operator` and return its output. Each input that is not a `Tensor` becomes a constant."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        output = f"{operator}_{len(self._nodes)}"
        domain = CONTRIB_DOMAIN if operator in CONTRIB_OPERATORS else None
        self._nodes.append(onnx.helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def add_layer_norm(self, states: Tensor, weights: Weights, name: str, epsilon: float) -> Tensor:
        scale, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
        return self.add_node("LayerNormalization", states, scale, shift, epsilon=epsilon)

    def add_float_linear(self, inputs: Tensor, linear: Linear) -> Tensor:
        return self.add_node("Add", self.add_node("MatMul", inputs, linear.weight), linear.bias)

    def add_block_rotation(self, inputs: Tensor, rotation: np.ndarray) -> Tensor:
        """Multiply each block of `len(rotation)` channels by `rotation`."""
        blocks = self.add_node("MatMul", self.add_node("Reshape", inputs, [-1, len(rotation)]), rotation)
        return self.add_node("Reshape", blocks, self.add_node("Shape", inputs))

    def _add_integer_product(self, codes: Tensor, step: float, weight: np.ndarray, *bias: Any) -> Tensor:
        weight_codes, scales = quantize_weight(weight)
        return self.add_node("MatMulIntegerToFloat", codes, weight_codes, step, scales, ZERO_POINT, "", *bias)

    def add_normalized_linears(self, inputs: Tensor, *linears: Linear) -> list[Tensor]:
        """Apply each of `linears` to `inputs`, which have unit variance and so need no dynamic scale."""
        if not self.quantized:
            return [self.add_float_linear(inputs, linear) for linear in linears]
        step = NORMALIZED_RANGE / MAX_CODE
        codes = self.add_node("QuantizeLinear", inputs, step, ZERO_POINT)
        return [self._add_integer_product(codes, step, *linear) for linear in linears]

    def add_scaled_linear(self, inputs: Tensor, linear: Linear) -> Tensor:
        """Apply `linear` with one quantization scale per token, so no token's error depends on its batch."""
        if not self.quantized:
            return self.add_float_linear(inputs, linear)
        limits = self.add_node("Max", self.add_node("ReduceMax", self.add_node("Abs", inputs), [-1]), 1e-12)
        scaled = self.add_node("Mul", inputs, self.add_node("Reciprocal", limits))
        codes = self.add_node("QuantizeLinear", scaled, 1 / MAX_CODE, ZERO_POINT)
        product = self._add_integer_product(codes, 1 / MAX_CODE, linear.weight)
        return self.add_node("Add", self.add_node("Mul", product, limits), linear.bias)

    def build_model(self, **outputs: Tensor) -> onnx.ModelProto:
        """Return the model whose float32 outputs have the names of the keyword arguments."""
        nodes = [onnx.helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs
        ]
        graph = onnx.helper.make_graph(
            self._nodes + nodes, "network", self._inputs, declared, self._constants
        )
        opsets = [onnx.helper.make_opsetid("", 23), onnx.helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11)


@dataclass(frozen=True)
class EncoderConfig:
    """The part of a Hugging Face encoder's config that its weights' shapes do not give."""

    num_attention_heads: int
    hidden_act: str
    layer_norm_eps: float
    causal: bool = False


class Encoder:
    """Adds a stack of pre-norm transformer layers to a graph.

    The residual stream is kept centered and rotated. Layer normalization then reduces to RMS normalization,
    which commutes with the rotation, so both cost nothing at run time.
    """

    def __init__(self, graph: GraphBuilder, weights: Weights, prefix: str, config: EncoderConfig) -> None:
        self.graph, self.weights, self.prefix, self.config = graph, weights, prefix, config
        self.width = len(weights[f"{prefix}.encoder.layers.0.layer_norm1.weight"])
        self.rotation = create_random_rotation(self.width)
        self.centering_rotation = self.rotation - self.rotation.mean(axis=0)

    def _add_rms_norm(self, states: Tensor) -> Tensor:
        scale = np.ones(self.width, np.float32)
        return self.graph.add_node("RMSNormalization", states, scale, epsilon=self.config.layer_norm_eps)

    def _load_input_projection(self, name: str, norm_name: str) -> Linear:
        linear = Linear.from_weights(self.weights, name).fold_layer_norm(self.weights, norm_name)
        return linear.rotate_inputs(self.rotation)

    def _add_output_projection(
        self, states: Tensor, inputs: Tensor, name: str, rotation: np.ndarray
    ) -> Tensor:
        linear = Linear.from_weights(self.weights, name).transform_outputs(self.centering_rotation)
        update = self.graph.add_scaled_linear(inputs, linear.rotate_inputs(rotation))
        return self.graph.add_node("Add", states, update)

    def _add_attention(self, states: Tensor, layer: str, readout: Tensor | None) -> Tensor:
        graph, head_count = self.graph, self.config.num_attention_heads
        query, key, value = (
            self._load_input_projection(f"{layer}.self_attn.{part}_proj", f"{layer}.layer_norm1")
            for part in "qkv"
        )
        # Attention is linear in each head's values, so rotating them rotates its output.
        rotation = create_hadamard_rotation(self.width // head_count)
        projections = graph.add_normalized_linears(
            self._add_rms_norm(states), query, key, value.transform_outputs(rotation)
        )
        context = graph.add_node(
            "MultiHeadAttention", *projections, num_heads=head_count, unidirectional=int(self.config.causal)
        )
        if readout:
            states, context = (
                graph.add_node("GatherND", tensor, readout, batch_dims=1) for tensor in (states, context)
            )
        return self._add_output_projection(states, context, f"{layer}.self_attn.out_proj", rotation)

    def _add_mlp(self, states: Tensor, layer: str) -> Tensor:
        graph = self.graph
        expansion = self._load_input_projection(f"{layer}.mlp.fc1", f"{layer}.layer_norm2")
        (hidden,) = graph.add_normalized_linears(self._add_rms_norm(states), expansion)
        hidden = graph.add_node(ACTIVATION_OPERATORS[self.config.hidden_act], hidden)
        rotation = np.eye(1, dtype=np.float32)
        if graph.quantized:
            # This rotation cannot be folded through the activation, so it is computed, in small blocks.
            rotation = create_hadamard_rotation(len(expansion.bias))
            hidden = graph.add_block_rotation(hidden, rotation)
        return self._add_output_projection(states, hidden, f"{layer}.mlp.fc2", rotation)

    def add_layers(self, embeddings: Tensor, final_norm: str, readout: Tensor | None = None) -> Tensor:
        """Return the states `[batch, tokens, width]` after all layers and the normalization `final_norm`.

        With `readout`, token indices of shape `[batch, 1, 1]`, only that token of each sequence is returned.
        """
        states = self.graph.add_node("MatMul", embeddings, self.centering_rotation)
        layer_count = sum(
            name.startswith(self.prefix) and name.endswith("layer_norm1.weight") for name in self.weights
        )
        for index in range(layer_count):
            layer = f"{self.prefix}.encoder.layers.{index}"
            states = self._add_attention(states, layer, readout if index == layer_count - 1 else None)
            states = self._add_mlp(states, layer)
        scale, shift = (self.weights[f"{self.prefix}.{final_norm}.{part}"] for part in ("weight", "bias"))
        return self.graph.add_float_linear(self._add_rms_norm(states), Linear(self.rotation.T * scale, shift))
