"""Reads a model config and the files beside it, whether Headrace wrote them or they were made for another backend."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.base.option_types import show, unknown_name
from headrace.integration import find_small_files, have_same_tokenizer
from headrace_triton.configs import foreign
from headrace_triton.configs.completion import dialect_of
from headrace_triton.configs.deployment import DEPLOYMENT_NAMES, Deployment
from headrace_triton.configs.files import ADAPTERS_FILE, LLM_API_FILE, VLLM_FILE, read_settings_file
from headrace_triton.dialects.dialect import Dialect, Settings
from headrace_triton.dialects.tensorrt.llm_api import LlmApiSettings
from headrace_triton.dialects.tensors import Tensor
from headrace_triton.dialects.vllm import VllmSettings

logger = logging.getLogger(__name__)

_READ_ELSEWHERE = ("dialect", "triton_config.decoupled", "EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")
_UNFILLED = re.compile(r"\s*(\$\{[^}]*\})?\s*")
_VOCABULARIES = {"native": foreign.NONE, "control": foreign.NONE, "vllm": foreign.VLLM, "llm_api": foreign.LLM_API}
_LAYOUT = (
    *(f"{kind}_parallel" for kind in ("tensor", "pipeline", "data", "expert")),
    "routing",
    "prefill_replicas",
    "participant_ids",
    "device_ids",
)
_TOKENIZING_DIALECTS = ("preprocessing", "postprocessing", "tensorrt_llm_bls")
_FILES = {"vllm": VLLM_FILE, "llm_api": LLM_API_FILE}


@dataclass(frozen=True)
class ModelConfig:
    dialect: Dialect
    decoupled: bool
    settings: Settings
    deployment: Deployment
    output_types: Mapping[str, np.dtype]
    """As the config declares them."""

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.dialect.inputs}

    @cached_property
    def required(self) -> set[str]:
        return {tensor.name for tensor in self.dialect.inputs if tensor.required}


def read_config(config: Mapping[str, Any], version_folder: Path, gpu: int | None = None) -> ModelConfig:
    """`gpu` is the device that the config's instance group pins."""
    dialect, folder = dialect_of(config, version_folder), version_folder.parent
    if bool(config.get("max_batch_size")) != dialect.batched:
        wanted = "above 0" if dialect.batched else "0; a parameter of that name sets the engine's batch size"
        raise StartupError(f"in {folder / 'config.pbtxt'}, max_batch_size must be {wanted}")
    values: dict[str, Any] = {} if gpu is None else {"device": f"cuda:{gpu}"}
    if limit := int(config.get("dynamic_batching", {}).get("default_queue_policy", {}).get("max_queue_size", 0)):
        values |= {"max_queue_size": limit} if dialect.name == "tensorrt_llm" else {}
    sources = {folder / "config.pbtxt": {key: one["string_value"] for key, one in config.get("parameters", {}).items()}}
    if name := _FILES.get(dialect.name):
        sources = {version_folder / name: read_settings_file(version_folder / name)} | sources
    for path, given in sources.items():
        try:
            values |= _translate(path, given, dialect)
        except StartupError as error:
            raise StartupError(f"in {path}, {error}") from None
    if "model" not in values:
        raise StartupError(f'{folder / "config.pbtxt"} needs the parameter "model": a Hugging Face name or folder')
    if values.get("decoding_mode") in ("medusa", "lookahead"):
        values.setdefault("speculation", values["decoding_mode"])
    _settle_ranks(values)
    if isinstance(sources.get(version_folder / LLM_API_FILE, {}).get("lora_config"), dict):
        values["enable_lora"] = True
    own = {option.name: values.pop(option.name, None) for option in dialect.settings.declared()}
    settings = dialect.settings.from_mapping(own)
    if isinstance(settings, VllmSettings) and settings.enable_lora and "lora" not in values:
        values["lora"] = _named_adapters(version_folder / ADAPTERS_FILE)
    if isinstance(settings, LlmApiSettings) and settings.enable_lora:
        values.setdefault("lora_folders", "/")  # As in the original, a request may then name any folder.
    deployment = Deployment.of(values, folder, Path.cwd(), version_folder)
    _refuse_compiled_engine(Path(deployment.model), folder)
    if dialect.name in _TOKENIZING_DIALECTS:
        _check_tokenizer_dir(sources[folder / "config.pbtxt"].get("tokenizer_dir", ""), deployment, folder)
    decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
    types = {output["name"]: _numpy_type(output["data_type"]) for output in config["output"]}
    return ModelConfig(dialect, decoupled, settings, deployment, types)


def _translate(path: Path, given: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    """Settings by our names, checked. Where one is given by both names, ours wins."""
    vocabulary = _VOCABULARIES.get(dialect.name, foreign.TENSORRT)
    own_names = {option.name for option in dialect.settings.declared()}
    known = {
        *DEPLOYMENT_NAMES,
        *own_names,
        *vocabulary.applied,
        *vocabulary.unused,
        *vocabulary.refused,
        *_READ_ELSEWHERE,
    }
    values, unused = {}, []
    for name, value in sorted(_filled(given, known), key=lambda setting: setting[0] in DEPLOYMENT_NAMES):
        ours = vocabulary.applied.get(name, name)
        if name not in known:
            raise StartupError(unknown_name("setting", name, known))
        if name in vocabulary.refused:
            if str(value).lower() not in vocabulary.refused[name]:
                raise StartupError(f"{name} is {show(value)}, which Headrace does not support; remove it")
        elif name in vocabulary.unused:
            unused.append(name)
        elif name not in _READ_ELSEWHERE:
            convert = vocabulary.conversions.get(ours, _same) if name in vocabulary.applied else _same
            try:
                values[ours] = convert(value)
                if ours != "model":
                    (dialect.settings if ours in own_names else ExecutorConfig).check_all({ours: values[ours]})
            except (ValueError, TypeError, StartupError) as error:
                cause = f": {error}" if isinstance(error, StartupError) else ""
                raise StartupError(f"{name} is {show(value)}, which cannot be applied{cause}") from None
    if "max_tokens_in_paged_kv_cache" in given and "kv_cache_tokens" in values:
        values.setdefault("free_gpu_memory_fraction", 0.9)  # there, the smaller of the two always wins
    if unused:
        logger.info("%s has settings with no effect here: %s", path, ", ".join(unused))
    return values


def _settle_ranks(values: dict[str, Any]) -> None:
    """Where other backends mean something else by the same settings."""
    layout = ExecutorConfig.check_all({name: values.get(name) for name in _LAYOUT})
    ranks = len(layout.get("participant_ids") or layout.get("device_ids") or ())
    if ranks > 1 and layout.keys() <= {"participant_ids", "device_ids"}:
        values["tensor_parallel"] = ranks  # which a compiled engine would have told
    if layout.get("device_ids") and str(values.get("device")).startswith("cuda:"):
        del values["device"]  # an instance group pins only the first
    if layout.get("expert_parallel") and layout.get("data_parallel", 1) == 1 < layout.get("tensor_parallel", 1):
        del values["expert_parallel"]  # which those ranks always are


def _named_adapters(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise StartupError(f"in {path.with_name(VLLM_FILE)}, enable_lora is true, which needs {path.name} beside it")
    adapters = read_settings_file(path)
    if not all(name and isinstance(folder, str) and folder for name, folder in adapters.items()):
        raise StartupError(f"{path} must map names to folders, not hold {show(adapters)}")
    return adapters


def _same(value: Any) -> Any:
    return value


def _filled(given: Mapping[str, Any], known: set[str], section: str = "") -> Iterator[tuple[str, Any]]:
    """Leaves out what is empty or an unfilled `${...}`, and joins a section's name to those of its members."""
    for key, value in given.items():
        name = section + str(key)
        if isinstance(value, dict) and any(one.startswith(f"{name}.") for one in known):
            # A member of a section that is unused as a whole needs no name of its own.
            members = _filled(value, known, f"{name}.")
            yield from ((member if member in known or name not in known else name, one) for member, one in members)
        elif value is not None and not (isinstance(value, str) and _UNFILLED.fullmatch(value)):
            yield name, value.strip() if isinstance(value, str) and name != "chat_template" else value


def _check_tokenizer_dir(given: str, deployment: Deployment, folder: Path) -> None:
    """In the original, this setting decides the token ids. All models of an engine have one tokenizer here."""
    config = deployment.config
    if _UNFILLED.fullmatch(given) or config.tokenizer:
        return
    named = Deployment.of({"model": given.strip()}, folder, Path.cwd()).model
    if named == deployment.model:
        return
    try:
        if have_same_tokenizer(find_small_files(named), find_small_files(deployment.model, config.revision)):
            return
        cause = "its tokenizer files differ from the model's"
    except (StartupError, OSError) as error:
        cause = str(error)
    raise StartupError(
        f"in {folder / 'config.pbtxt'}, tokenizer_dir is {show(given)}, but {cause}; remove it to use the model's "
        'tokenizer, or name it as the parameter "tokenizer" in the config of every model of this engine'
    )


def _refuse_compiled_engine(model: Path, folder: Path) -> None:
    if model.is_dir() and any(model.glob("*.engine")):
        raise StartupError(
            f"{model} holds a compiled TensorRT engine, which Headrace cannot read; in {folder / 'config.pbtxt'}, "
            'set the parameter "model" to the Hugging Face name or folder that it was built from'
        )


def _numpy_type(declared: str) -> np.dtype:
    name = declared.removeprefix("TYPE_").lower().replace("fp", "float")
    return np.dtype({"string": "object", "bf16": "float32"}.get(name, name))
