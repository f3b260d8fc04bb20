"""PEFT's `adapter_config.json`. Each key is applied, known to have no effect at inference, or refused by name."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.base.errors import HeadraceError
from headrace.base.messages import show
from headrace.base.option_types import Integer, Number

APPLIED_KEYS = frozenset(
    {
        *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
        *("use_dora", "modules_to_save", "trainable_token_indices"),
    }
)
INERT_KEYS = frozenset(
    {
        # These say where the adapter came from, and how PEFT should hold it.
        *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
        *("runtime_config", "fan_in_fan_out", "megatron_config", "megatron_core", "merge_weights", "dtype"),
        # These act only in training. ms-swift writes the last three.
        *("lora_dropout", "velora_config", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
        # These act only together with an initialization, a variant or a tensor that is checked by itself.
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
        *("qalora_group_size", "ensure_weight_tying"),
    }
)
SUPPORTED_VALUES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Every other initialization changes the base model's weights, so the adapter does not fit the checkpoint.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora"),
    # PEFT turns even an empty object into a variant with default settings.
    **dict.fromkeys(("kasa_config", "monteclora_config", "arrow_config", "use_bdlora"), (None, False)),
}
_DEFAULT_RANK = 8
_DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class PeftConfig:
    """A config of LoRA or DoRA. A `path` is a module's name in the model that the adapter was trained on."""

    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        """Any key that is not listed must be off, which lets through the defaults that a newer PEFT adds."""
        for name, value in {"peft_type": None, **self.settings}.items():
            if name in APPLIED_KEYS or name in INERT_KEYS:
                continue
            is_supported = value in SUPPORTED_VALUES[name] if name in SUPPORTED_VALUES else not value
            if not is_supported:
                raise HeadraceError(f"it has {name} {show(value)}, and only LoRA and DoRA are supported")

    @property
    def uses_dora(self) -> bool:
        return bool(self.settings.get("use_dora"))

    def trainable_tokens(self, path: str, is_embedding: bool) -> list[int] | None:
        """Returns the ids whose rows the adapter replaces in this module. A plain list applies to the embedding."""
        indices = self.settings.get("trainable_token_indices")
        if isinstance(indices, Mapping):
            return next((ids for name, ids in indices.items() if _matches([name], path)), None)
        return indices if is_embedding else None

    def check_saved_modules(self, saved_paths: list[str]) -> None:
        """Raises unless each of `modules_to_save` is among the modules whose tensors have been applied."""
        for name in self.settings.get("modules_to_save") or ():
            if not any(path.endswith(name) for path in saved_paths):
                raise HeadraceError(
                    f"it has modules_to_save {show(name)}, which names no embedding or LM head among its tensors"
                )

    def rank(self, path: str) -> int:
        return Integer(1).convert(self._by_pattern("rank_pattern", path, self.settings.get("r", _DEFAULT_RANK)))

    def scale(self, path: str) -> float:
        alpha = self._by_pattern("alpha_pattern", path, self.settings.get("lora_alpha", _DEFAULT_ALPHA))
        exponent = 0.5 if self.settings.get("use_rslora") else 1
        return float(Number(-1e9, 1e9).convert(alpha) / self.rank(path) ** exponent)

    def targets(self, path: str) -> bool:
        """Whether PEFT adapts this module. It leaves out the tensors of any other."""
        targets = self.settings.get("target_modules")
        if _matches(self.settings.get("exclude_modules") or (), path):
            return False
        if targets is None or str(targets).lower() == "all-linear":
            return True
        if isinstance(targets, str) or path in targets:
            return _matches(targets, path)
        return _matches(targets, path) and self._is_in_chosen_layer(path)

    def requires(self, module: str) -> bool:
        """Whether an adapter that was made for this model must hold tensors for the module."""
        targets = self.settings.get("target_modules")
        if not isinstance(targets, list) or self.settings.get("layers_to_transform") is not None:
            return False
        return not self.settings.get("exclude_modules") and module.endswith(tuple(f".{name}" for name in targets))

    def _by_pattern(self, key: str, path: str, default: Any) -> Any:
        for pattern, value in (self.settings.get(key) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                return value
        return default

    def _is_in_chosen_layer(self, path: str) -> bool:
        layers = self.settings.get("layers_to_transform")
        if layers is None or layers == []:
            return True
        containers = self.settings.get("layers_pattern") or [r"(?<=\.)[^.]*"]
        if isinstance(containers, str):
            containers = [containers]
        if isinstance(layers, int):
            layers = [layers]
        for container in containers:
            if match := re.search(rf"(?:^|\.){container}\.(?P<layer>\d+)\.", path):
                return int(match["layer"]) in layers
        return False


def _matches(modules: Any, path: str) -> bool:
    """`modules` is a regex for the whole path, or a list of its possible endings."""
    if isinstance(modules, str):
        return re.fullmatch(modules, path) is not None
    return any(path == name or path.endswith(f".{name}") for name in modules)
