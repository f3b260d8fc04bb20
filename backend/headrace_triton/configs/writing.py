"""Writes `config.pbtxt` files."""

import json
import re
from collections.abc import Iterable, Mapping

from headrace_triton.dialects.dialect import Dialect
from headrace_triton.dialects.tensorrt import text
from headrace_triton.dialects.tensorrt.tensors import RELAYED_OUTPUTS
from headrace_triton.dialects.tensors import Tensor

_MOST_ROWS = 256  # of one request; it does not bound the engine's batch


def model_config(name: str, backend: str, dialect: Dialect, decoupled: bool, parameters: Mapping[str, object]) -> str:
    lines = [
        f"name: {_quoted(name)}",
        f'backend: "{backend}"',
        f"max_batch_size: {_MOST_ROWS if dialect.batched else 0}",
        f"model_transaction_policy {{ decoupled: {json.dumps(decoupled)} }}",
        "",
        "# This instance only parses and answers. The engine batches, and places itself by the device parameter.",
        "instance_group [{ count: 1, kind: KIND_CPU }]",
        "",
        *_tensors(dialect.inputs, dialect.outputs),
        "",
        "# Any option of `headrace serve` may be a parameter, with underscores in its name.",
        "# Models share an engine only if they agree on all of those.",
        *(
            f'parameters {{ key: "{key}", value {{ string_value: {_quoted(value)} }} }}'
            for key, value in {"dialect": dialect.name, **parameters}.items()
        ),
    ]
    return "\n".join(lines) + "\n"


def ensemble_config() -> str:
    def inner(wiring: Mapping[str, str]) -> dict[str, str]:
        return {name: f"_{source}" for name, source in wiring.items()}

    def produced(wiring: Mapping[str, str]) -> dict[str, str]:
        return {source: f"_{source}" for source in wiring.values()}

    relayed = {tensor.name: tensor.name for tensor in RELAYED_OUTPUTS}
    steps = [
        _step("preprocessing", text.TO_PREPROCESSING, produced(text.PREPROCESSING_TO_CORE)),
        _step(
            "tensorrt_llm",
            inner(text.PREPROCESSING_TO_CORE | {"return_cancel_handle": "RETURN_TEXT"}) | text.TO_CORE,
            produced(text.CORE_TO_POSTPROCESSING) | relayed,
        ),
        _step("postprocessing", inner(text.CORE_TO_POSTPROCESSING), {"OUTPUT": "text_output"}),
    ]
    head = ['name: "ensemble"', 'platform: "ensemble"', f"max_batch_size: {_MOST_ROWS}", ""]
    tensors = _tensors(text.ENSEMBLE_INPUTS, text.ENSEMBLE_OUTPUTS)
    return "\n".join([*head, *tensors, "", "ensemble_scheduling {", *steps, "}"]) + "\n"


def _step(model: str, inputs: Mapping[str, str], outputs: Mapping[str, str]) -> str:
    maps = [
        f'    {side}_map {{ key: "{own}", value: "{outer}" }}'
        for side, wiring in (("input", inputs), ("output", outputs))
        for own, outer in wiring.items()
    ]
    return "\n".join(["  step {", f'    model_name: "{model}"', "    model_version: -1", *maps, "  }"])


def _tensors(inputs: Iterable[Tensor], outputs: Iterable[Tensor]) -> list[str]:
    def row(tensor: Tensor, optional: bool) -> str:
        suffix = ", optional: true" if optional else ""
        return f'  {{ name: "{tensor.name}", data_type: TYPE_{tensor.data_type}, dims: {list(tensor.dims)}{suffix} }}'

    input_rows = ",\n".join(row(tensor, not tensor.required) for tensor in inputs)
    return ["input [", input_rows, "]", "output [", ",\n".join(row(tensor, False) for tensor in outputs), "]"]


def _quoted(value: object) -> str:
    spelled = value if isinstance(value, str) else json.dumps(value)
    escaped = re.sub(rb'[^ -~]|["\\]', lambda match: b"\\%03o" % match[0][0], spelled.encode())
    return f'"{escaped.decode()}"'
