"""The ONNX graphs of the image and text encoders of OWL-ViT and SigLIP, built from their checkpoints."""

import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from sg_retrieval.features.export.convnext import build_convnext
from sg_retrieval.features.export.graph import (
    ACTIVATION_OPERATORS,
    Encoder,
    EncoderConfig,
    GraphBuilder,
    Linear,
    Tensor,
    Weights,
    load_weights,
)
from sg_retrieval.features.runtime import CLIP_NORMALIZATION, SIGLIP_NORMALIZATION, Normalization

# config.json omits the values that equal these defaults of transformers.
OWLVIT_IMAGE_DEFAULTS = EncoderConfig(12, "quick_gelu", 1e-5)
OWLVIT_TEXT_DEFAULTS = EncoderConfig(8, "quick_gelu", 1e-5, causal=True)
SIGLIP_DEFAULTS = EncoderConfig(12, "gelu_pytorch_tanh", 1e-6)


def _load_config(directory: Path, section: str, defaults: EncoderConfig) -> EncoderConfig:
    values = json.loads((directory / "config.json").read_bytes())[section]
    return replace(defaults, **{name: values[name] for name in vars(defaults) if name in values})


def _add_patch_embedding(
    graph: GraphBuilder, weights: Weights, prefix: str, grid_size: int, normalization: Normalization
) -> Tensor:
    """Declare the input `pixels`, one square RGB image, and return its patches' embeddings."""
    kernel = weights[f"{prefix}.embeddings.patch_embedding.weight"]
    width, _, patch_size, _ = kernel.shape
    pixels = graph.add_input("pixels", np.uint8, [grid_size * patch_size] * 2 + [3])
    rows = graph.add_node("Reshape", pixels, [grid_size, patch_size, grid_size, 3 * patch_size])
    patches = graph.add_node(
        "Reshape", graph.add_node("Transpose", rows, perm=[0, 2, 1, 3]), [1, grid_size**2, -1]
    )
    patches = graph.add_node("Cast", patches, to=onnx.TensorProto.FLOAT)
    patches = graph.add_node("Sub", patches, np.tile(255 * np.array(normalization.mean), patch_size**2))
    weight = (kernel.transpose(0, 2, 3, 1) / (255 * np.array(normalization.std))).reshape(width, -1).T
    bias = weights.get(f"{prefix}.embeddings.patch_embedding.bias", np.zeros(width))
    # In int8, this one layer would cause 20 times the error of all the others.
    return graph.add_float_linear(patches, Linear(weight, bias))


def _add_box_head(graph: GraphBuilder, weights: Weights, states: Tensor, grid_size: int) -> Tensor:
    for index in range(3):
        states = graph.add_float_linear(states, Linear.from_weights(weights, f"box_head.dense{index}"))
        states = graph.add_node("Gelu", states) if index < 2 else states
    rows, columns = np.indices((grid_size, grid_size)).reshape(2, -1) + 1
    anchors = np.column_stack([columns, rows, np.ones((grid_size**2, 2))]) / grid_size
    logits = np.log((anchors + 1e-4) / (1 - anchors + 1e-4))
    return graph.add_node("Sigmoid", graph.add_node("Add", states, logits))


def _add_class_head(graph: GraphBuilder, weights: Weights, states: Tensor) -> Tensor:
    embeddings, scale, shift = (
        graph.add_float_linear(states, Linear.from_weights(weights, f"class_head.{name}"))
        for name in ("dense0", "logit_scale", "logit_shift")
    )
    scale = graph.add_node("Add", graph.add_node("Elu", scale), 1.0)
    gain = graph.add_node("Div", scale, graph.add_node("ReduceL2", embeddings, [-1]))
    columns = graph.add_node("Mul", states, gain), gain, graph.add_node("Mul", shift, scale)
    return graph.add_node("Concat", *columns, axis=-1)


def _add_position_embeddings(
    graph: GraphBuilder, tokens: Tensor, positions: np.ndarray, grid_size: int
) -> Tensor:
    """Add `positions`, class token first, interpolated to `grid_size` as transformers does it."""
    trained_size, width = math.isqrt(len(positions) - 1), positions.shape[1]
    if grid_size == trained_size:
        return graph.add_node("Add", tokens, positions)
    grid = positions[1:].T.reshape(1, width, trained_size, trained_size)
    resized = graph.add_node("Resize", grid, "", "", [1, width, grid_size, grid_size], mode="cubic")
    rows = graph.add_node("Transpose", graph.add_node("Reshape", resized, [width, -1]))
    return graph.add_node("Add", tokens, graph.add_node("Concat", positions[:1], rows, axis=0))


def build_owlvit_image_encoder(directory: Path, quantized: bool, image_size: int) -> onnx.ModelProto:
    """Map `pixels` to `boxes` `[1, patches, 4]` (center, size) and `features` `[1, patches, width + 2]`."""
    prefix = "owlvit.vision_model"
    weights = load_weights(directory, prefix, "box_head", "class_head", "layer_norm")
    config = _load_config(directory, "vision_config", OWLVIT_IMAGE_DEFAULTS)
    positions = weights[f"{prefix}.embeddings.position_embedding.weight"]
    graph = GraphBuilder(quantized)
    grid_size = image_size // weights[f"{prefix}.embeddings.patch_embedding.weight"].shape[-1]

    patches = _add_patch_embedding(graph, weights, prefix, grid_size, CLIP_NORMALIZATION)
    tokens = graph.add_node(
        "Concat", weights[f"{prefix}.embeddings.class_embedding"][None, None], patches, axis=1
    )
    tokens = _add_position_embeddings(graph, tokens, positions, grid_size)
    tokens = graph.add_layer_norm(tokens, weights, f"{prefix}.pre_layernorm", config.layer_norm_eps)
    tokens = Encoder(graph, weights, prefix, config).add_layers(tokens, "post_layernorm")
    class_token = graph.add_node("Slice", tokens, [0], [1], [1])
    states = graph.add_node("Mul", graph.add_node("Slice", tokens, [1], [1 + grid_size**2], [1]), class_token)
    states = graph.add_layer_norm(states, weights, "layer_norm", config.layer_norm_eps)
    return graph.build_model(
        boxes=_add_box_head(graph, weights, states, grid_size),
        features=_add_class_head(graph, weights, states),
    )


def _add_attention_pooling(
    graph: GraphBuilder, weights: Weights, tokens: Tensor, config: EncoderConfig
) -> Tensor:
    prefix = "vision_model.head"

    def add_linear(inputs: Tensor, name: str) -> Tensor:
        return graph.add_float_linear(inputs, Linear.from_weights(weights, f"{prefix}.{name}"))

    matrices, biases = (
        np.split(weights[f"{prefix}.attention.in_proj_{part}"], 3) for part in ("weight", "bias")
    )
    query = weights[f"{prefix}.probe"] @ matrices[0].T + biases[0]
    key, value = (graph.add_float_linear(tokens, Linear(matrices[part].T, biases[part])) for part in (1, 2))
    context = graph.add_node("MultiHeadAttention", query, key, value, num_heads=config.num_attention_heads)
    pooled = add_linear(context, "attention.out_proj")
    hidden = add_linear(
        graph.add_layer_norm(pooled, weights, f"{prefix}.layernorm", config.layer_norm_eps), "mlp.fc1"
    )
    hidden = graph.add_node(ACTIVATION_OPERATORS[config.hidden_act], hidden)
    return graph.add_node("Add", pooled, add_linear(hidden, "mlp.fc2"))


def build_siglip_image_encoder(directory: Path, quantized: bool) -> onnx.ModelProto:
    """Map `pixels` to the unit vector `embedding` `[1, 1, width]`."""
    prefix = "vision_model"
    weights, config = (
        load_weights(directory, prefix),
        _load_config(directory, "vision_config", SIGLIP_DEFAULTS),
    )
    positions = weights[f"{prefix}.embeddings.position_embedding.weight"]
    graph = GraphBuilder(quantized)
    patches = _add_patch_embedding(graph, weights, prefix, math.isqrt(len(positions)), SIGLIP_NORMALIZATION)
    tokens = graph.add_node("Add", patches, positions)
    tokens = Encoder(graph, weights, prefix, config).add_layers(tokens, "post_layernorm")
    pooled = _add_attention_pooling(graph, weights, tokens, config)
    return graph.build_model(embedding=graph.add_node("LpNormalization", pooled))


def _build_text_encoder(
    weights: Weights, prefix: str, config: EncoderConfig, head: str, quantized: bool
) -> onnx.ModelProto:
    """Map `tokens`, embeddings plus positions, to the unit vector `embedding` at index `readout`."""
    graph = GraphBuilder(quantized)
    encoder = Encoder(graph, weights, prefix, config)
    tokens = graph.add_input("tokens", np.float32, ["texts", "tokens", encoder.width])
    states = encoder.add_layers(
        tokens, "final_layer_norm", graph.add_input("readout", np.int64, ["texts", 1, 1])
    )
    projected = graph.add_float_linear(states, Linear.from_weights(weights, head))
    return graph.build_model(embedding=graph.add_node("LpNormalization", projected))


def build_owlvit_text_encoder(directory: Path, quantized: bool) -> onnx.ModelProto:
    prefix, head = "owlvit.text_model", "owlvit.text_projection"
    config = _load_config(directory, "text_config", OWLVIT_TEXT_DEFAULTS)
    return _build_text_encoder(load_weights(directory, prefix, head), prefix, config, head, quantized)


def build_siglip_text_encoder(directory: Path, quantized: bool) -> onnx.ModelProto:
    prefix, head = "text_model", "text_model.head"
    config = _load_config(directory, "text_config", SIGLIP_DEFAULTS)
    return _build_text_encoder(load_weights(directory, prefix), prefix, config, head, quantized)


BUILDERS: dict[str, Callable[..., onnx.ModelProto]] = {
    "convnext": build_convnext,
    "owlvit_image": build_owlvit_image_encoder,
    "owlvit_text": build_owlvit_text_encoder,
    "siglip_image": build_siglip_image_encoder,
    "siglip_text": build_siglip_text_encoder,
}
