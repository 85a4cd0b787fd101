"""The ONNX graph of a timm ConvNeXt, built from its checkpoint. Its MLPs, most of the work, can be int8."""

import json
import math
from pathlib import Path

import numpy as np
import onnx

from sg_retrieval.features.export.graph import (
    GraphBuilder,
    Linear,
    Tensor,
    Weights,
    create_hadamard_rotation,
    load_weights,
    quantize_weight,
)

EPSILON = 1e-6
STAGE_COUNT = 4
ROTATION_SIZE = 32
GELU_ZERO_POINT, MIN_GELU_RANGE = 20, 2.0
"""GELU is at least -0.17, which 20 of the 255 codes reach once the other 235 span 2 or more."""


def _add_convolution(
    graph: GraphBuilder, states: Tensor, weights: Weights, name: str, depthwise: bool = False
) -> Tensor:
    """`states` and the result have their channels last. A dense kernel's stride is its size."""
    kernel = weights[f"{name}.weight"]
    size = kernel.shape[-1]
    attributes = {"group": len(kernel), "pads": [size // 2] * 4} if depthwise else {"strides": [size] * 2}
    inputs = graph.add_node("Transpose", states, perm=[0, 3, 1, 2])
    outputs = graph.add_node("Conv", inputs, kernel, weights[f"{name}.bias"], **attributes)
    return graph.add_node("Transpose", outputs, perm=[0, 2, 3, 1])


def _add_gelu_linear(graph: GraphBuilder, inputs: Tensor, linear: Linear) -> Tensor:
    """Apply GELU and then `linear`, with one asymmetric quantization range per cell."""
    hidden = graph.add_node("Gelu", inputs)
    if not graph.quantized:
        return graph.add_float_linear(hidden, linear)
    limits = graph.add_node("Max", graph.add_node("ReduceMax", hidden, [-1]), MIN_GELU_RANGE)
    step, zero_point = 1 / (255 - GELU_ZERO_POINT), np.uint8(GELU_ZERO_POINT)
    scaled = graph.add_node("Mul", hidden, graph.add_node("Reciprocal", limits))
    codes = graph.add_node("QuantizeLinear", scaled, step, zero_point)
    weight_codes, scales = quantize_weight(linear.weight)
    product = graph.add_node("MatMulIntegerToFloat", codes, weight_codes, step, scales, zero_point)
    return graph.add_node("Add", graph.add_node("Mul", product, limits), linear.bias)


def _add_block(graph: GraphBuilder, states: Tensor, weights: Weights, name: str) -> Tensor:
    gains = weights[f"{name}.gamma"]
    mixed = _add_convolution(graph, states, weights, f"{name}.conv_dw", depthwise=True)
    normalized = graph.add_node("LayerNormalization", mixed, np.ones_like(gains), epsilon=EPSILON)
    # A rotation cannot be folded through the depthwise convolution, so it is computed, in small blocks.
    rotation = create_hadamard_rotation(math.gcd(len(gains), ROTATION_SIZE))
    expansion = Linear.from_weights(weights, f"{name}.mlp.fc1").fold_layer_norm(weights, f"{name}.norm")
    (hidden,) = graph.add_normalized_linears(
        graph.add_block_rotation(normalized, rotation), expansion.rotate_inputs(rotation)
    )
    weight, bias = Linear.from_weights(weights, f"{name}.mlp.fc2")
    return graph.add_node(
        "Add", states, _add_gelu_linear(graph, hidden, Linear(weight * gains, bias * gains))
    )


def build_convnext(directory: Path, quantized: bool) -> onnx.ModelProto:
    """Map RGB `pixels` `[1, h, w, 3]` to the last two stages' maps, with each cell normalized."""
    weights, graph = load_weights(directory, "stem.", "stages."), GraphBuilder(quantized)
    config = json.loads((directory / "config.json").read_bytes())["pretrained_cfg"]
    pixels = graph.add_input("pixels", np.uint8, [1, "height", "width", 3])
    states = graph.add_node("Cast", pixels, to=onnx.TensorProto.FLOAT)
    states = graph.add_node("Sub", states, 255.0 * np.array(config["mean"]))
    states = graph.add_node("Div", states, 255.0 * np.array(config["std"]))
    states = graph.add_layer_norm(
        _add_convolution(graph, states, weights, "stem.0"), weights, "stem.1", EPSILON
    )
    maps = {}
    for stage in range(STAGE_COUNT):
        prefix = f"stages.{stage}"
        if stage:
            states = graph.add_layer_norm(states, weights, f"{prefix}.downsample.0", EPSILON)
            states = _add_convolution(graph, states, weights, f"{prefix}.downsample.1")
        for block in range(sum(name.startswith(prefix) and name.endswith(".gamma") for name in weights)):
            states = _add_block(graph, states, weights, f"{prefix}.blocks.{block}")
        if stage >= STAGE_COUNT - 2:
            scale = np.ones_like(weights[f"{prefix}.blocks.0.gamma"])
            maps[f"stage_{stage}"] = graph.add_node("LayerNormalization", states, scale)
    return graph.build_model(**maps)
