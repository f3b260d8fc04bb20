"""Reads a model config and the files beside it, whether Headrace wrote them or they were made for another backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from headrace.api.config import ExecutorConfig
from headrace.base.errors import StartupError
from headrace.base.messages import show
from headrace.integration import find_small_files, have_same_tokenizer
from headrace_triton.configs.completion import dialect_of
from headrace_triton.configs.deployment import Deployment
from headrace_triton.configs.files import ADAPTERS_FILE, SETTINGS_FILES, VLLM_FILE, read_settings_file
from headrace_triton.configs.translation import is_unfilled, translate_settings
from headrace_triton.dialects.dialect import Dialect, Settings
from headrace_triton.dialects.tensorrt.llm_api import LlmApiSettings
from headrace_triton.dialects.tensors import Tensor
from headrace_triton.dialects.vllm import VllmSettings

_METHODS_BY_DECODING_MODE = {"medusa": "medusa", "lookahead": "lookahead", "eagle": "eagle3"}
_PARALLEL_OPTIONS = (
    "tensor_parallel",
    "pipeline_parallel",
    "data_parallel",
    "expert_parallel",
    "routing",
    "prefill_replicas",
    "participant_ids",
    "device_ids",
)
_TOKENIZING_DIALECTS = ("preprocessing", "postprocessing", "tensorrt_llm_bls")


@dataclass(frozen=True)
class ModelConfig:
    """What Headrace takes from the config of one Triton model."""

    dialect: Dialect
    decoupled: bool
    settings: Settings
    deployment: Deployment
    output_types: Mapping[str, np.dtype]
    """The type of each output as the config declares it, which may differ from the dialect's."""

    @cached_property
    def inputs(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.dialect.inputs}

    @cached_property
    def required_inputs(self) -> set[str]:
        return {tensor.name for tensor in self.dialect.inputs if tensor.required}


def read_config(config: Mapping[str, Any], version_folder: Path, gpu: int | None = None) -> ModelConfig:
    """`config` is Triton's JSON form of `config.pbtxt`. `gpu` is the device that its instance group pins."""
    dialect = dialect_of(config, version_folder)
    config_path = version_folder.parent / "config.pbtxt"
    if bool(config.get("max_batch_size")) != dialect.batched:
        wanted = "above 0" if dialect.batched else "0; a parameter of that name sets the engine's batch size"
        raise StartupError(f"in {config_path}, max_batch_size must be {wanted}")
    parameters = {name: value["string_value"] for name, value in config.get("parameters", {}).items()}
    values = _triton_settings(config, dialect, gpu) | _read_settings(dialect, parameters, version_folder, config_path)
    if "model" not in values:
        raise StartupError(f'{config_path} needs the parameter "model": a Hugging Face name or folder')
    if method := _METHODS_BY_DECODING_MODE.get(str(values.get("decoding_mode"))):
        values.setdefault("speculation", method)
    _reconcile_parallelism(values)
    settings = _pop_dialect_settings(values, dialect, version_folder)
    deployment = Deployment.of(values, config_path.parent, Path.cwd(), version_folder)
    if "model" not in parameters:
        _check_engine_folder(parameters.get("gpt_model_path", ""), deployment, config_path)
    _refuse_compiled_engine(Path(deployment.model), config_path)
    if dialect.name in _TOKENIZING_DIALECTS:
        _check_tokenizer_dir(parameters.get("tokenizer_dir", ""), deployment, config_path)
    decoupled = bool(config.get("model_transaction_policy", {}).get("decoupled"))
    output_types = {output["name"]: _numpy_type(output["data_type"]) for output in config["output"]}
    return ModelConfig(dialect, decoupled, settings, deployment, output_types)


def _triton_settings(config: Mapping[str, Any], dialect: Dialect, gpu: int | None) -> dict[str, Any]:
    """Returns the engine options that follow from Triton's own fields of the config."""
    values: dict[str, Any] = {}
    if gpu is not None:
        values["device"] = f"cuda:{gpu}"
    max_queue_size = int(config.get("dynamic_batching", {}).get("default_queue_policy", {}).get("max_queue_size", 0))
    if max_queue_size and dialect.name == "tensorrt_llm":
        values["max_queue_size"] = max_queue_size
    return values


def _read_settings(
    dialect: Dialect, parameters: Mapping[str, str], version_folder: Path, config_path: Path
) -> dict[str, Any]:
    """The parameters of `config.pbtxt` override the dialect's own settings file."""
    values: dict[str, Any] = {}
    in_file: dict[str, Any] = {}
    if dialect.name in SETTINGS_FILES:
        path = version_folder / SETTINGS_FILES[dialect.name]
        in_file = read_settings_file(path)
        values = translate_settings(path, in_file, dialect)
    values |= translate_settings(config_path, parameters, dialect)
    if dialect.name == "llm_api" and isinstance(in_file.get("lora_config"), dict):
        values["enable_lora"] = True
    return values


def _reconcile_parallelism(values: dict[str, Any]) -> None:
    """Adjusts the values where other backends mean something else by the same settings."""
    given = ExecutorConfig.check_all({name: values.get(name) for name in _PARALLEL_OPTIONS})
    num_ranks = len(given.get("participant_ids") or given.get("device_ids") or ())
    # TensorRT-LLM would read the parallel sizes from its compiled engine.
    if num_ranks > 1 and given.keys() <= {"participant_ids", "device_ids"}:
        values["tensor_parallel"] = num_ranks
    # An instance group pins only the first of the devices.
    if given.get("device_ids") and str(values.get("device")).startswith("cuda:"):
        del values["device"]
    # Headrace always spreads the experts over tensor-parallel ranks, and its option is about data-parallel ones.
    if given.get("expert_parallel") and given.get("data_parallel", 1) == 1 and given.get("tensor_parallel", 1) > 1:
        del values["expert_parallel"]


def _pop_dialect_settings(values: dict[str, Any], dialect: Dialect, version_folder: Path) -> Settings:
    """Takes the dialect's settings out of `values`, and puts in the engine options that they imply."""
    given = {option.name: values.pop(option.name, None) for option in dialect.settings.declared()}
    settings = dialect.settings.from_mapping(given)
    if isinstance(settings, VllmSettings) and settings.enable_lora and "lora" not in values:
        values["lora"] = _read_adapters(version_folder / ADAPTERS_FILE)
    if isinstance(settings, LlmApiSettings) and settings.enable_lora:
        values.setdefault("lora_folders", "/")  # As in TensorRT-LLM, a request may then name any folder.
    return settings


def _read_adapters(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise StartupError(f"in {path.with_name(VLLM_FILE)}, enable_lora is true, which needs {path.name} beside it")
    adapters = read_settings_file(path)
    if not all(name and isinstance(folder, str) and folder for name, folder in adapters.items()):
        raise StartupError(f"{path} must map names to folders, not hold {show(adapters)}")
    return adapters


def _check_tokenizer_dir(tokenizer_dir: str, deployment: Deployment, config_path: Path) -> None:
    """In TensorRT-LLM, this setting decides the token ids. Here, all models of an engine have one tokenizer."""
    config = deployment.config
    if is_unfilled(tokenizer_dir) or config.tokenizer:
        return
    tokenizer = Deployment.of({"model": tokenizer_dir.strip()}, config_path.parent, Path.cwd()).model
    if tokenizer == deployment.model:
        return
    try:
        if have_same_tokenizer(find_small_files(tokenizer), find_small_files(deployment.model, config.revision)):
            return
        cause = "its tokenizer files differ from the model's"
    except (StartupError, OSError) as error:
        cause = str(error)
    raise StartupError(
        f"in {config_path}, tokenizer_dir is {show(tokenizer_dir)}, but {cause}; remove it to use the model's "
        'tokenizer, or name it as the parameter "tokenizer" in the config of every model of this engine'
    )


def _check_engine_folder(given: str, deployment: Deployment, config_path: Path) -> None:
    """`gpt_model_path` has often named a compiled engine, on a machine that is gone."""
    looks_like_a_path = given.strip().startswith(("/", ".", "~")) or given.count("/") > 1
    if looks_like_a_path and not Path(deployment.model).exists():
        raise StartupError(
            f"in {config_path}, gpt_model_path is {show(given)}, where there is no folder; add the parameter "
            '"model" with the Hugging Face name or folder of the checkpoint'
        )


def _refuse_compiled_engine(model: Path, config_path: Path) -> None:
    if model.is_dir() and any(model.glob("*.engine")):
        raise StartupError(
            f"{model} holds a compiled TensorRT engine, which Headrace cannot read; in {config_path}, "
            'set the parameter "model" to the Hugging Face name or folder that it was built from'
        )


def _numpy_type(data_type: str) -> np.dtype:
    name = data_type.removeprefix("TYPE_").lower().replace("fp", "float")
    return np.dtype({"string": "object", "bf16": "float32"}.get(name, name))
