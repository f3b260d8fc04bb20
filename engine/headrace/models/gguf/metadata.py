"""Reads the keys that a GGUF file has for its architecture, and makes sure that none is dropped."""

from collections.abc import Mapping
from typing import Any

from headrace.base.errors import StartupError
from headrace.base.messages import show

_REQUIRED: Any = object()
# The tensors' shapes tell the first three. The others change nothing where text is all that is served.
_WITHOUT_EFFECT = {
    *("vocab_size", "attention.value_length", "feed_forward_length"),
    *("rope.scaling.finetuned", "rope.dimension_sections"),
}
_DEFAULTS: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "expert_count": (0,),
    "expert_used_count": (0,),
}
_DEFAULTS |= dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1))


class Keys:
    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self._prefix = f"{architecture}."
        self._metadata = metadata
        self._read = set[str]()

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        value = self._metadata.get(self._prefix + key, default)
        if value is _REQUIRED:
            raise StartupError(f"it has no key {self._prefix}{key}")
        return value

    def check_all_are_applied(self) -> None:
        for name, value in self._metadata.items():
            key = name.removeprefix(self._prefix)
            if key != name and key not in self._read | _WITHOUT_EFFECT and value not in _DEFAULTS.get(key, ()):
                raise StartupError(f"{name} = {show(value)} is not supported")
