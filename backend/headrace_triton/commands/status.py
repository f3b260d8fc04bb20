"""`headrace status`, which shows a running server's models and their load."""

from typing import Any

import msgspec

from headrace.base.logs import checkpoint_name
from headrace_triton.commands.client import HttpClient
from headrace_triton.description import Description

_HEADINGS = ("MODEL", "CHECKPOINT", "KIND", "STATE", "RUNNING", "WAITING", "KV CACHE", "ADAPTERS")


def status_text(client: HttpClient) -> str:
    """Only a native model can describe itself. The other Triton models are listed under their checkpoints."""
    configs = {name: client.config(name) for name in client.loaded_models()}
    rows: dict[tuple[str, ...], None] = {}
    for name, config in configs.items():
        has_description = any(output["name"] == "description" for output in config.get("output", []))
        if has_description and config["backend"] == "headrace" and not _has_twin(name, configs):
            rows[_row(msgspec.json.decode(client.describe(name), type=Description))] = None
    by_checkpoint: dict[str, list[str]] = {}
    for name in configs:
        by_checkpoint.setdefault(_checkpoint(name, configs), []).append(name)
    lines = [*_table([_HEADINGS, *rows]), ""] if rows else []
    lines.append("Triton models:" if configs else "Triton has loaded no model.")
    lines += [f"  {checkpoint}: {', '.join(names)}" for checkpoint, names in by_checkpoint.items()]
    return "\n".join(lines)


def _has_twin(name: str, configs: dict[str, Any]) -> bool:
    return name.endswith("_unary") and name.removesuffix("_unary") in configs


def _checkpoint(name: str, configs: dict[str, Any]) -> str:
    """An ensemble has the checkpoint of its first step."""
    config = configs.get(name, {})
    for step in config.get("ensemble_scheduling", {}).get("step", [])[:1]:
        config = configs.get(step["model_name"], {})
    parameters = config.get("parameters", {})
    model = parameters.get("model") or parameters.get("gpt_model_path")
    return checkpoint_name(model["string_value"]) if model else "no checkpoint in the config"


def _row(model: Description) -> tuple[str, ...]:
    load = model.load
    return (
        ", ".join(model.names),
        model.checkpoint,
        model.kind,
        "ready" if model.is_ready else "restarting",
        str(load.running),
        str(load.waiting),
        f"{load.kv_blocks_used / load.kv_blocks_capacity:.0%}" if load.kv_blocks_capacity else "-",
        ", ".join(model.adapters) or "-",
    )


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
