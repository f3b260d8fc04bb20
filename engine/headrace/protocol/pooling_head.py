"""Runs sentence-transformers' modules that follow the pooling, such as `Dense`, on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.protocol.model_info import HeadModule

_MIN_NORM = 1e-12
_LAYER_NORM_EPS = 1e-5


def sigmoid(values: np.ndarray) -> np.ndarray:
    result: np.ndarray = np.exp(-np.logaddexp(0, -values))
    return result


def _gelu(values: np.ndarray) -> np.ndarray:
    erf = np.array([math.erf(value / math.sqrt(2)) for value in values.tolist()], np.float32)
    result: np.ndarray = values * (1 + erf) / 2
    return result


ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda values: values,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "GELU": _gelu,
    "Sigmoid": sigmoid,
    "SiLU": lambda values: values * sigmoid(values),
}
"""The activations that a `Dense` module may have, by their class names in `torch.nn`."""


@dataclass(frozen=True)
class HeadLayer:
    module: HeadModule
    weights: dict[str, np.ndarray]
    """The module's tensors, by their names in its file."""


def normalized(values: np.ndarray) -> np.ndarray:
    length = math.sqrt(np.square(values, dtype=np.float64).sum())
    return values / max(length, _MIN_NORM)


def run_head(layers: Sequence[HeadLayer], values: np.ndarray) -> np.ndarray:
    for layer in layers:
        values = _MODULES[layer.module.kind](layer, values)
    return values


def _matvec(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
    # Unlike matmul, einsum starts no BLAS threads, which would fight the kernels' threads for the cores.
    result: np.ndarray = np.einsum("oi,i->o", matrix, values)
    return result


def _dense(layer: HeadLayer, values: np.ndarray) -> np.ndarray:
    linear = _matvec(layer.weights["linear.weight"], values) + layer.weights.get("linear.bias", 0)
    result = ACTIVATIONS[layer.module.activation](linear)
    if "residual.weight" in layer.weights:
        result = result + _matvec(layer.weights["residual.weight"], values)
    elif layer.module.has_residual:
        result = result + values
    return result


def _layer_norm(layer: HeadLayer, values: np.ndarray) -> np.ndarray:
    standardized = (values - values.mean()) / math.sqrt(values.var() + _LAYER_NORM_EPS)
    result: np.ndarray = standardized * layer.weights["norm.weight"] + layer.weights["norm.bias"]
    return result


def _splade(layer: HeadLayer, values: np.ndarray) -> np.ndarray:
    """Both of SPLADE's activations keep the order of values, so they may follow the pooling of the largest."""
    activated: np.ndarray = np.log1p(np.maximum(values, 0))
    return np.log1p(activated) if layer.module.activation == "log1p_relu" else activated


_MODULES: dict[str, Callable[[HeadLayer, np.ndarray], np.ndarray]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": lambda layer, values: normalized(values),
    "SpladePooling": _splade,
}
