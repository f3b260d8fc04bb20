"""Writes `config.pbtxt` files."""

import json
import re
from collections.abc import Iterable, Mapping

from headrace_triton.dialects.dialect import Dialect
from headrace_triton.dialects.tensorrt import text
from headrace_triton.dialects.tensorrt.tensors import RELAYED_OUTPUTS
from headrace_triton.dialects.tensors import Tensor

_MAX_ROWS = 256
"""The most rows in one Triton request. It does not limit the engine's batch."""


def model_config(name: str, backend: str, dialect: Dialect, decoupled: bool, parameters: Mapping[str, object]) -> str:
    lines = [
        f"name: {_quoted(name)}",
        f'backend: "{backend}"',
        f"max_batch_size: {_MAX_ROWS if dialect.batched else 0}",
        f"model_transaction_policy {{ decoupled: {json.dumps(decoupled)} }}",
        "",
        "# This instance only parses and answers. The engine batches, and places itself by the device parameter.",
        "instance_group [{ count: 1, kind: KIND_CPU }]",
        "",
        *_tensor_lines(dialect.inputs, dialect.outputs),
        "",
        "# Any option of `headrace serve` may be a parameter, with underscores in its name.",
        "# Models share an engine only if they agree on all of those.",
        *(_parameter_line(key, value) for key, value in {"dialect": dialect.name, **parameters}.items()),
    ]
    return "\n".join(lines) + "\n"


def names_model(config_text: str, model: str) -> bool:
    """Says whether a config that `model_config` has written is for this checkpoint."""
    return _parameter_line("model", model) in config_text


def _parameter_line(key: str, value: object) -> str:
    return f'parameters {{ key: "{key}", value {{ string_value: {_quoted(value)} }} }}'


def ensemble_config(prefix: str = "") -> str:
    """The names of the ensemble and of its steps start with `prefix`."""

    # The tensors between two steps have a leading underscore, which keeps them apart from the ensemble's own.
    def from_earlier_step(wiring: Mapping[str, str]) -> dict[str, str]:
        return {name: f"_{feeder}" for name, feeder in wiring.items()}

    def to_later_step(wiring: Mapping[str, str]) -> dict[str, str]:
        return {feeder: f"_{feeder}" for feeder in wiring.values()}

    relayed = {tensor.name: tensor.name for tensor in RELAYED_OUTPUTS}
    core_inputs = from_earlier_step(text.PREPROCESSING_TO_CORE | {"return_cancel_handle": "RETURN_TEXT"}) | text.TO_CORE
    lines = [
        f'name: "{prefix}ensemble"',
        'platform: "ensemble"',
        f"max_batch_size: {_MAX_ROWS}",
        "",
        *_tensor_lines(text.ENSEMBLE_INPUTS, text.ENSEMBLE_OUTPUTS),
        "",
        "ensemble_scheduling {",
        *_step_lines(f"{prefix}preprocessing", text.TO_PREPROCESSING, to_later_step(text.PREPROCESSING_TO_CORE)),
        *_step_lines(f"{prefix}tensorrt_llm", core_inputs, to_later_step(text.CORE_TO_POSTPROCESSING) | relayed),
        *_step_lines(
            f"{prefix}postprocessing", from_earlier_step(text.CORE_TO_POSTPROCESSING), {"OUTPUT": "text_output"}
        ),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _step_lines(model: str, input_map: Mapping[str, str], output_map: Mapping[str, str]) -> list[str]:
    return [
        "  step {",
        f'    model_name: "{model}"',
        "    model_version: -1",
        *(f'    input_map {{ key: "{key}", value: "{value}" }}' for key, value in input_map.items()),
        *(f'    output_map {{ key: "{key}", value: "{value}" }}' for key, value in output_map.items()),
        "  }",
    ]


def _tensor_lines(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> list[str]:
    def entry(tensor: Tensor, optional: bool) -> str:
        suffix = ", optional: true" if optional else ""
        return f'  {{ name: "{tensor.name}", data_type: TYPE_{tensor.data_type}, dims: {list(tensor.dims)}{suffix} }}'

    input_entries = ",\n".join(entry(tensor, optional=not tensor.required) for tensor in inputs)
    output_entries = ",\n".join(entry(tensor, optional=False) for tensor in outputs)
    return ["input [", input_entries, "]", "output [", output_entries, "]"]


def _quoted(value: object) -> str:
    """Returns a protobuf string, with octal escapes for quotes, backslashes and all that is not printable ASCII."""
    spelled = value if isinstance(value, str) else json.dumps(value)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], spelled.encode())
    return f'"{escaped.decode()}"'
