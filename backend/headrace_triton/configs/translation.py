"""Translates the settings in one file, which may have another backend's names, into checked options."""

import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.base.messages import show, unknown_name
from headrace_triton.configs import foreign
from headrace_triton.configs.deployment import DEPLOYMENT_NAMES
from headrace_triton.configs.speculation import SPECULATION_SECTION, translate_speculation
from headrace_triton.dialects.dialect import Dialect

logger = logging.getLogger(__name__)

_READ_ELSEWHERE = ("dialect", "triton_config.decoupled", "EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_UNFILLED = re.compile(r"\s*(\$\{[^}]*\})?\s*")
_FOREIGN_SETTINGS = {"native": foreign.NONE, "control": foreign.NONE, "vllm": foreign.VLLM, "llm_api": foreign.LLM_API}


def is_unfilled(value: object) -> bool:
    """Says whether a value is empty, or a `${...}` of NVIDIA's templates that nobody has filled in."""
    return value is None or (isinstance(value, str) and _UNFILLED.fullmatch(value) is not None)


def translate_settings(path: Path, given: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Returns the settings of the file at `path` by Headrace's names. Where both names are given, Headrace's wins."""
    try:
        return _translate(path, given, dialect)
    except StartupError as error:
        raise StartupError(f"in {path}, {error}") from None


def _translate(path: Path, given: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    table = _FOREIGN_SETTINGS.get(dialect.name, foreign.TENSORRT)
    dialect_names = {option.name for option in dialect.settings.declared()}
    known = {*DEPLOYMENT_NAMES, *dialect_names, *table.applied, *table.unused, *table.refused, *_READ_ELSEWHERE}
    if SPECULATION_SECTION in table.unused and isinstance(section := given.get(SPECULATION_SECTION), dict):
        options, others = translate_speculation(section)
        given = {**options, **given, SPECULATION_SECTION: others}
    values: dict[str, Any] = {}
    unused = []
    # Headrace's own names are sorted last, so that they overwrite the others.
    for name, value in sorted(_flatten(given, known), key=lambda setting: setting[0] in DEPLOYMENT_NAMES):
        if name not in known:
            raise StartupError(unknown_name("setting", name, known))
        if name in table.refused:
            if str(value).lower() not in table.refused[name]:
                raise StartupError(f"{name} is {show(value)}, which Headrace does not support; remove it")
        elif name in table.unused:
            unused.append(name)
        elif name not in _READ_ELSEWHERE:
            option = table.applied.get(name, name)
            declaration = dialect.settings if option in dialect_names else ExecutorConfig
            try:
                values[option] = table.convert(name, value)
                if option != "model":
                    declaration.check_all({option: values[option]})
            except (ValueError, TypeError, StartupError) as error:
                cause = f": {error}" if isinstance(error, StartupError) else ""
                raise StartupError(f"{name} is {show(value)}, which cannot be applied{cause}") from None
    if "max_tokens_in_paged_kv_cache" in given and "kv_cache_tokens" in values:
        # In TensorRT-LLM both limits always apply, and the smaller wins.
        values.setdefault("free_gpu_memory_fraction", 0.9)
    if unused:
        logger.info("%s has settings with no effect here: %s", path, ", ".join(unused))
    return values


def _flatten(given: Mapping[str, Any], known: set[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the settings that are filled in. A member of a section gets the name `section.member`."""
    for key, value in given.items():
        name = prefix + str(key)
        if isinstance(value, dict) and any(known_name.startswith(f"{name}.") for known_name in known):
            for member, member_value in _flatten(value, known, f"{name}."):
                # An unknown member of a section that is unused as a whole goes by the section's name.
                counts_as_section = member not in known and name in known
                yield (name if counts_as_section else member), member_value
        elif not is_unfilled(value):
            if isinstance(value, str) and name != "chat_template":
                value = value.strip()
            yield name, value
