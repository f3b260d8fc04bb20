"""Tells which dialect a config is in, and adds what it leaves out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.base.errors import StartupError
from headrace.base.messages import show, unknown_name
from headrace.base.option_types import Flag
from headrace_triton.configs.files import LLM_API_FILE, SETTINGS_FILES, read_settings_file
from headrace_triton.dialects.catalog import DIALECTS
from headrace_triton.dialects.dialect import Dialect

_DIALECT_BY_INPUT = {
    "request_output_len": "tensorrt_llm",
    "QUERY": "preprocessing",
    "TOKENS_BATCH": "postprocessing",
    "max_tokens": "tensorrt_llm_bls",
    "sampling_param_max_tokens": "llm_api",
}
_DIALECT_BY_BACKEND = {"vllm": "vllm", "tensorrtllm": "tensorrt_llm"}


def _guess_dialect(config: Mapping[str, Any], version_folder: Path) -> str:
    """A config that was made for another backend shows its dialect by an input, a settings file or the backend."""
    for tensor in config.get("input", []):
        if tensor["name"] in _DIALECT_BY_INPUT:
            return _DIALECT_BY_INPUT[tensor["name"]]
    for dialect, file_name in SETTINGS_FILES.items():
        if (version_folder / file_name).exists():
            return dialect
    return _DIALECT_BY_BACKEND.get(config["backend"], "native")


def dialect_of(config: Mapping[str, Any], version_folder: Path) -> Dialect:
    named = config.get("parameters", {}).get("dialect", {}).get("string_value")
    name = named or _guess_dialect(config, version_folder)
    if name not in DIALECTS:
        raise StartupError(unknown_name("dialect", name, DIALECTS))
    return DIALECTS[name]


def complete_config(completion: Any, version_folder: Path) -> None:
    """A tensor that the config declares stays as it is, since NVIDIA's releases differ in types and shapes."""
    config = completion.as_dict()
    dialect = dialect_of(config, version_folder)
    declared_inputs = {tensor["name"] for tensor in config["input"]}
    declared_outputs = {tensor["name"] for tensor in config["output"]}
    for tensor in dialect.inputs:
        if tensor.name not in declared_inputs:
            completion.add_input(tensor.as_config() | {"optional": not tensor.required})
    for tensor in dialect.outputs:
        if tensor.name not in declared_outputs:
            completion.add_output(tensor.as_config())
    if "model_transaction_policy" not in config:
        completion.set_model_transaction_policy({"decoupled": _is_decoupled_by_default(dialect, version_folder)})


def _is_decoupled_by_default(dialect: Dialect, version_folder: Path) -> bool:
    if dialect.name != "llm_api":
        return dialect.name in ("native", "vllm")
    path = version_folder / LLM_API_FILE
    section = read_settings_file(path).get("triton_config") or {}
    try:
        return Flag().convert(section.get("decoupled", False))
    except (ValueError, AttributeError):
        raise StartupError(f"in {path}, triton_config must have decoupled as {Flag()}, not {show(section)}") from None
