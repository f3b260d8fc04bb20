"""Reads the JSON files of sentence-transformers. A key that is not known here is refused by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.base.errors import StartupError, first_line
from headrace.base.json_parsing import parse_json
from headrace.base.messages import show
from headrace.base.option_types import OptionType
from headrace.models.checkpoint.files import read_json, read_text

# Early versions named the Transformer module's file after the model's family.
_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
_TRANSFORMER_FILES = tuple(f"sentence_{family}_config.json" for family in _FAMILIES)


@dataclass(frozen=True)
class Settings:
    """A JSON object, with the name by which errors call it."""

    name: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path, name: str) -> "Settings":
        """A file that is absent has no settings."""
        return cls(name, read_json(folder / name) if (folder / name).exists() else {})

    def allow_only(self, keys: Collection[str]) -> None:
        unknown = sorted(key for key, value in self.values.items() if key not in keys and value is not None)
        if unknown:
            raise StartupError(f"{self.name} has {', '.join(unknown)}, which is not supported")

    def get(self, key: str, kind: OptionType, default: Any = None) -> Any:
        value = self.values.get(key)
        try:
            return default if value is None else kind.convert(value)
        except (ValueError, OverflowError) as error:
            raise StartupError(f"in {self.name}, {kind.error_message(key, value, error)}") from None

    def choice(self, key: str, *supported: Any) -> Any:
        """Returns the key's value, which must be one of `supported`. The first of those is the default."""
        value = self.values.get(key)
        if value is not None and value not in supported:
            raise StartupError(
                f"{self.name} has the {key} {show(value)}, which is not supported; "
                f"this model can have {' or '.join(map(repr, supported))}"
            )
        return supported[0] if value is None else value

    def section(self, key: str) -> "Settings":
        values = self.values.get(key) or {}
        if not isinstance(values, Mapping):
            raise StartupError(f"in {self.name}, {key} must be an object, not {show(values)}")
        return Settings(f"{key} in {self.name}", values)


@dataclass(frozen=True)
class Module:
    """An entry of `modules.json`, with the settings from its folder."""

    kind: str
    """The name of the module's class."""
    path: str
    settings: Settings


def read_modules(folder: Path) -> list[Module]:
    """Returns the modules in their order, which begins with the Transformer."""
    path = folder / "modules.json"
    text = read_text(path)
    try:
        entries = parse_json("it", text)
        classes = [entry["type"].rpartition(".") for entry in entries]
        paths = [PurePosixPath(entry["path"]) for entry in entries]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise StartupError(f"cannot read {path}: {first_line(error)}") from None

    modules = []
    for entry, (package, _, kind), module_path in zip(entries, classes, paths, strict=True):
        if kind == "MLMTransformer":
            kind = "Transformer"
        Settings("modules.json", entry).allow_only(("idx", "name", "path", "type", "kwargs"))
        if package.partition(".")[0] != "sentence_transformers":
            raise StartupError(f"modules.json has {entry['type']}, which is the checkpoint's own code, and is not run")
        if module_path.is_absolute() or ".." in module_path.parts or (kind == "Transformer" and module_path.parts):
            raise StartupError(f"modules.json puts a {kind} module in {show(entry['path'])}, which is not supported")
        if kind == "Transformer":
            settings = transformer_settings(folder)
        else:
            settings = Settings.read(folder, str(module_path / "config.json"))
        modules.append(Module(kind, str(module_path), settings))
    if not modules or modules[0].kind != "Transformer":
        found = f"a {modules[0].kind} module" if modules else "nothing"
        raise StartupError(f"modules.json must begin with a Transformer module, and it begins with {found}")
    return modules


def transformer_settings(folder: Path) -> Settings:
    files = (Settings.read(folder, name) for name in _TRANSFORMER_FILES)
    return next((settings for settings in files if settings.values), Settings(_TRANSFORMER_FILES[0], {}))
