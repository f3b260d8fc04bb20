"""The files beside a config that other backends keep their settings in."""

import codecs
from pathlib import Path
from typing import Any

from headrace.base.errors import RequestError, StartupError
from headrace.base.option_types import parse_json

VLLM_FILE, LLM_API_FILE = "model.json", "model.yaml"
ADAPTERS_FILE = "multi_lora.json"


def read_settings_file(path: Path) -> dict[str, Any]:
    """An empty mapping if there is no such file."""
    if not path.exists():
        return {}
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        content = parse_json("it", text) if path.suffix == ".json" else _parse_yaml(text)
    except (OSError, ValueError, RequestError) as error:
        raise StartupError(f"cannot read {path}: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a mapping of names to values")
    return {str(name): value for name, value in content.items()}


def _parse_yaml(text: str) -> Any:
    import yaml  # few models need it

    try:
        return yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"it is not valid YAML: {error}") from None
