"""How a checkpoint wants its states pooled, by sentence-transformers' files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headrace.core.model_info import PoolingInfo
from headrace.errors import StartupError, first_line
from headrace.kinds import parse_json
from headrace.models.files import read_json
from headrace.models.spec import DecoderSpec
from headrace_kernels.ops import POOLINGS

_OLDER_NAMES = {"cls_token": "cls", "max_tokens": "max", "mean_tokens": "mean", "weightedmean_tokens": "weightedmean"}


def _optional(folder: Path | None, name: str) -> dict[str, Any]:
    return read_json(folder / name) if folder and (folder / name).exists() else {}


def read_pooling(folder: Path | None, described: Mapping[str, Any], spec: DecoderSpec) -> PoolingInfo | None:
    """None for a model that gives no embeddings."""
    if spec.encoder:
        return None
    general = _optional(folder, "config_sentence_transformers.json")
    if spec.num_labels:
        return PoolingInfo("cls", _has_sigmoid(described, general, spec), spec.num_labels, True, spec.token_types)
    modules, mode = _modules(folder), "lasttoken" if spec.causal else "mean"
    try:
        for kind in sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"}):
            raise StartupError(f"modules.json has a {kind} module, which is not supported")
        if general.get("default_prompt_name"):
            raise StartupError("config_sentence_transformers.json has a default_prompt_name, which is not supported")
        if folder and "Pooling" in modules:
            mode = _mode(folder / modules["Pooling"] / "config.json", ("lasttoken",) if spec.causal else POOLINGS)
    except StartupError:
        if spec.generates:
            return None
        raise
    lowercases = _optional(folder, "sentence_bert_config.json").get("do_lower_case") is True
    normalises = "Normalize" in modules if modules else spec.causal
    return PoolingInfo(mode, normalises, spec.hidden, False, spec.token_types, lowercases)


def trained_length(folder: Path | None, spec: DecoderSpec) -> int:
    """Where sentence-transformers cuts an encoder's input."""
    named = (
        _optional(folder, "sentence_bert_config.json").get("max_seq_length"),
        _optional(folder, "tokenizer_config.json").get("model_max_length"),
    )
    return min(next((one for one in named if isinstance(one, int) and one > 1), spec.positions), spec.positions)


def _modules(folder: Path | None) -> dict[str, str]:
    """Each one's folder, by its class."""
    if folder is None or not (path := folder / "modules.json").exists():
        return {}
    try:
        return {one["type"].rpartition(".")[2]: one["path"] for one in parse_json("it", path.read_text("utf-8-sig"))}
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from None


def _mode(path: Path, known: tuple[str, ...]) -> str:
    settings = read_json(path)
    flags = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    named = settings.get("pooling_mode") or [_OLDER_NAMES.get(flag, flag) for flag in flags]
    modes = named if isinstance(named, list) else [named]
    if len(modes) != 1 or modes[0] not in known:
        raise StartupError(f"{path} asks for the pooling {modes}; this model supports one of {', '.join(known)}")
    return str(modes[0])


def _has_sigmoid(described: Mapping[str, Any], general: Mapping[str, Any], spec: DecoderSpec) -> bool:
    named = general.get("activation_fn") or (described.get("sentence_transformers") or {}).get("activation_fn")
    named = named or described.get("sbert_ce_default_activation_function")
    if named and not str(named).endswith((".Sigmoid", ".Identity")):
        raise StartupError(f"the checkpoint asks for the activation {named} on its scores, which is not supported")
    return str(named).endswith(".Sigmoid") if named else spec.num_labels == 1
