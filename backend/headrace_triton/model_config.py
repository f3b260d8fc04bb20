"""A Triton model config, written for a model and read back when Triton loads it."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.config import LIBRARY_ONLY, ExecutorConfig
from headrace.errors import StartupError
from headrace.options import unknown_name
from headrace_triton.dialects.dialect import Dialect, Tensor

BACKEND = "headrace"
SERVED_OPTIONS = [option for option in ExecutorConfig.declared() if option.name not in LIBRARY_ONLY]
_PYTHON_BACKEND_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")


@dataclass(frozen=True)
class Deployment:
    model: str
    config: ExecutorConfig


def write_config(name: str, dialect: Dialect, deployment: Deployment) -> str:
    parameters = {"model": deployment.model} | deployment.config.changed()
    lines = [
        f"name: {_quoted(name)}",
        f'backend: "{BACKEND}"',
        "max_batch_size: 0",
        "model_transaction_policy { decoupled: true }",
        "",
        "# This instance only parses and answers. The engine batches, and places itself by the device parameter.",
        "instance_group [{ count: 1, kind: KIND_CPU }]",
        "",
        *_tensor_list("input", dialect.inputs, ", optional: true"),
        *_tensor_list("output", dialect.outputs, ""),
        "",
        "# Any option of `headrace serve` may be a parameter, with underscores in its name.",
        *(
            f'parameters {{ key: "{key}", value {{ string_value: {_quoted(value)} }} }}'
            for key, value in parameters.items()
        ),
    ]
    return "\n".join(lines) + "\n"


def _tensor_list(field: str, tensors: tuple[Tensor, ...], suffix: str) -> list[str]:
    rows = [
        f'  {{ name: "{one.name}", data_type: TYPE_{one.data_type}, dims: {list(one.dims)}{suffix} }}'
        for one in tensors
    ]
    return [f"{field} [", ",\n".join(rows), "]"]


def _quoted(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'


def complete_config(config: Any, dialect: Dialect) -> None:
    """Adds what a config leaves out. Triton refuses a tensor that it declares in another way."""
    for tensor in dialect.inputs:
        config.add_input(tensor.described() | {"optional": True})
    for tensor in dialect.outputs:
        config.add_output(tensor.described())
    config.set_model_transaction_policy({"decoupled": True})


def read_config(config: Mapping[str, Any], folder: Path, dialect: Dialect) -> Deployment:
    """`folder` is the model's own, which relative paths start from."""
    if config.get("max_batch_size") or not config.get("model_transaction_policy", {}).get("decoupled"):
        raise StartupError("the model config must be decoupled, with max_batch_size 0; a parameter sets the batch size")
    known_inputs = [tensor.name for tensor in dialect.inputs]
    for declared in config.get("input", []):
        if declared["name"] not in known_inputs:
            raise StartupError(unknown_name("input", declared["name"], known_inputs))

    values = {name: value["string_value"] for name, value in config.get("parameters", {}).items()}
    known = ["model", *(option.name for option in SERVED_OPTIONS), *_PYTHON_BACKEND_PARAMETERS]
    for name in sorted(values.keys() - known):
        raise StartupError(unknown_name("parameter", name, known))
    given = {name: value for name, value in values.items() if value.strip() and name not in _PYTHON_BACKEND_PARAMETERS}
    given = {name: value if name == "chat_template" else value.strip() for name, value in given.items()}
    if "model" not in given:
        raise StartupError('the model config needs the parameter "model": a hub name or a folder')
    located = with_paths_from(folder, given)
    return Deployment(located.pop("model"), ExecutorConfig.from_mapping(located))


def with_paths_from(folder: Path, values: Mapping[str, Any]) -> dict[str, Any]:
    """Makes absolute those values that name something in `folder`."""
    located = dict(values)
    for name in ("model", "tokenizer", "chat_template"):
        if values.get(name) and os.path.exists(path := folder / os.path.expanduser(values[name])):
            located[name] = os.path.abspath(path)
    return located
