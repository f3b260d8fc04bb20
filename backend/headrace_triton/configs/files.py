"""Reads the files beside a config in which NVIDIA's backends keep their settings."""

from pathlib import Path
from typing import Any

from headrace.base.errors import RequestError, StartupError
from headrace.base.json_parsing import parse_json
from headrace_triton.text_files import read_text_file

VLLM_FILE = "model.json"
LLM_API_FILE = "model.yaml"
ADAPTERS_FILE = "multi_lora.json"
SETTINGS_FILES = {"vllm": VLLM_FILE, "llm_api": LLM_API_FILE}
"""The settings file of each dialect that has one."""


def read_settings_file(path: Path) -> dict[str, Any]:
    """Returns an empty mapping if there is no such file."""
    if not path.exists():
        return {}
    try:
        text = read_text_file(path)
        content = parse_json("it", text) if path.suffix == ".json" else _parse_yaml(text)
    except (OSError, ValueError, RequestError) as error:
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a mapping of names to values")
    return {str(name): value for name, value in content.items()}


def _parse_yaml(text: str) -> Any:
    import yaml  # Few models need it, and every model's process would pay for the import.

    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not valid YAML: {error}") from None
