"""Reads sentence-transformers' modules after the pooling, and loads their weights."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from headrace.base.errors import StartupError, first_line
from headrace.base.option_types import Flag, Integer, Text
from headrace.models.checkpoint.sentence_files import Module, Settings
from headrace.protocol.model_info import HeadModule
from headrace.protocol.pooling_head import ACTIVATIONS, HeadLayer

_EMBEDDING = "sentence_embedding"
_WIRING_KEYS = ("module_input_name", "module_output_name")


def read_head(modules: Sequence[Module], width: int, gives_scores: bool) -> list[HeadModule]:
    """`width` is the size of the pooled state. `gives_scores` is true for a cross-encoder, whose last module does."""
    head = []
    for module in modules:
        settings = module.settings
        settings.choice("module_input_name", _EMBEDDING)
        settings.choice("module_output_name", "scores" if gives_scores and module is modules[-1] else _EMBEDDING)
        if module.kind == "Dropout":
            continue  # It does nothing outside training.
        if module.kind == "Dense":
            head.append(_dense(module, width))
        elif module.kind == "LayerNorm":
            settings.allow_only(("dimension",))
            head.append(HeadModule(module.kind, module.path, width, width))
        elif module.kind == "Normalize":
            settings.allow_only(_WIRING_KEYS)
            head.append(HeadModule(module.kind, module.path, width, width))
        else:
            raise StartupError(f"modules.json has a {module.kind} module after the pooling, which is not supported")
        width = head[-1].outputs
    return head


def splade_module(module: Module, width: int) -> HeadModule:
    settings = module.settings
    sizes = ("embedding_dimension", "word_embedding_dimension", "chunk_size")
    settings.allow_only(("pooling_strategy", "activation_function", *sizes))
    settings.choice("pooling_strategy", "max")
    activation = settings.choice("activation_function", "relu", "log1p_relu")
    return HeadModule(module.kind, module.path, width, width, activation=activation)


def activation_name(settings: Settings, key: str, supported: Collection[str]) -> str | None:
    """Returns the name of the class in `torch.nn` whose import path this key holds."""
    path = settings.get(key, Text())
    if path is None:
        return None
    name: str = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in supported:
        raise StartupError(
            f"{settings.name} has the {key} {path}, which is not supported; these are: {', '.join(supported)}"
        )
    return name


def _dense(module: Module, width: int) -> HeadModule:
    settings = module.settings
    settings.allow_only(("in_features", "out_features", "bias", "activation_function", "use_residual", *_WIRING_KEYS))
    settings.choice("in_features", width)
    outputs = settings.get("out_features", Integer(1))
    if outputs is None:
        raise StartupError(f"modules.json has a Dense module, but there is no {settings.name} with its out_features")
    return HeadModule(
        module.kind,
        module.path,
        width,
        outputs,
        has_bias=settings.get("bias", Flag(), True),
        activation=activation_name(settings, "activation_function", ACTIVATIONS) or "Tanh",
        has_residual=settings.get("use_residual", Flag(), False),
    )


def load_head(folder: Path, modules: Sequence[HeadModule]) -> tuple[HeadLayer, ...]:
    return tuple(HeadLayer(module, _load_weights(folder, module)) for module in modules)


def _weight_shapes(module: HeadModule) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    if module.kind == "LayerNorm":
        shapes["norm.weight"] = (module.inputs,)
        shapes["norm.bias"] = (module.inputs,)
    if module.kind == "Dense":
        shapes["linear.weight"] = (module.outputs, module.inputs)
        if module.has_bias:
            shapes["linear.bias"] = (module.outputs,)
        if module.has_residual and module.inputs != module.outputs:
            shapes["residual.weight"] = (module.outputs, module.inputs)
    return shapes


def _load_weights(folder: Path, module: HeadModule) -> dict[str, np.ndarray]:
    wanted = _weight_shapes(module)
    if not wanted:
        return {}
    path = folder / module.path / "model.safetensors"
    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"cannot read the {module.kind} module's weights from {path}: {first_line(error)}") from None
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if found != wanted:
        raise StartupError(f"{path} holds {found}, but the {module.kind} module's config asks for {wanted}")
    return {name: tensor.float().numpy().copy() for name, tensor in tensors.items()}
