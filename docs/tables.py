"""Rewrites the docs' reference tables from the declarations in the source. Run it after you change a declaration."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from headrace import ExecutorConfig, SamplingConfig
from headrace.api.operations import OPERATIONS
from headrace.base.options import Option, Options
from headrace_triton.configs import foreign
from headrace_triton.configs.speculation import SPECULATION_SECTION
from headrace_triton.dialects import vllm
from headrace_triton.dialects.catalog import DIALECTS
from headrace_triton.dialects.native import NATIVE
from headrace_triton.dialects.tensorrt.tensors import ADDED_INPUTS
from headrace_triton.dialects.tensors import Tensor
from headrace_triton.metrics import families

PAGES = sorted(Path(__file__).parent.glob("*.md"))


def _table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


def _options(options: list[Option]) -> str:
    rows = [(f"`{option.name}`", option.kind, option.default_text, option.help) for option in options]
    return _table(["Option", "Values", "Default", "Meaning"], rows)


def _between(declaration: type[Options], first: str, end: str | None) -> str:
    """Tabulates the options from `first` up to, but not including, `end`."""
    options = declaration.declared()
    names = [option.name for option in options]
    stop = len(names) if end is None else names.index(end)
    return _options(options[names.index(first) : stop])


def _tensors(title: str, tensors: Iterable[Tensor]) -> str:
    rows = [(f"`{tensor.name}`", f"{tensor.data_type} {list(tensor.dims)}", tensor.help) for tensor in tensors]
    return _table([title, "Type", "Meaning"], rows)


def _metrics() -> str:
    metrics = [
        *families.MODEL_FAMILIES,
        *families.ENGINE_FAMILIES,
        families.expert_family(0),
        *families.replica_families(""),
    ]
    rows = [(f"`{metric.name}`", metric.kind.lower(), metric.help) for metric in metrics]
    return _table(["Metric", "Type", "Meaning"], rows)


def _argument(option: Option) -> str:
    if option.default is None:
        return f"`{option.name}`"
    return f"`{option.name}` ({json.dumps(option.default)})"


def _operations() -> str:
    rows = [
        (f"`{name}`", " ".join((operation.__doc__ or "").split()), ", ".join(map(_argument, operation.declared())))
        for name, operation in OPERATIONS.items()
    ]
    return _table(["Operation", "What it does", "Arguments"], rows)


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _refused() -> str:
    names_by_feature: dict[str, list[str]] = {}
    for dialect in DIALECTS.values():
        for tensor in dialect.inputs:
            if tensor.needs:
                names_by_feature.setdefault(tensor.needs, []).append(tensor.name)
    for key, (feature, _) in vllm.REFUSED_KEYS.items():
        names_by_feature.setdefault(feature, []).append(key)
    rows = [(feature, _names(names_by_feature[feature])) for feature in sorted(names_by_feature, key=str.lower)]
    return _table(["Missing feature", "Inputs and keys"], rows)


def _settings(vocabulary: foreign.ForeignSettings) -> str:
    rows = [(f"`{theirs}`", f"Sets `{ours}`") for theirs, ours in vocabulary.applied.items() if theirs != ours]
    unused = [name for name in vocabulary.unused if name != SPECULATION_SECTION]
    if SPECULATION_SECTION in vocabulary.unused:
        rows.append((_names([SPECULATION_SECTION]), "Sets the options of [speculation](speculation.md)"))
    rows.append((_names(unused), "Has no effect, and is named in the log"))
    rows.append((_names(vocabulary.refused), "Is refused, unless its value changes nothing"))
    return _table(["Setting", "In Headrace"], rows)


TABLES = {
    "refused inputs": _refused(),
    "added inputs": _tensors("Input", ADDED_INPUTS),
    "TensorRT-LLM settings": _settings(foreign.TENSORRT),
    "LLM API settings": _settings(foreign.LLM_API),
    "vLLM settings": _settings(foreign.VLLM),
    "media settings": _between(ExecutorConfig, "max_images", "device"),
    "engine options": _between(ExecutorConfig, "device", "trust_remote_code"),
    "model settings": _between(ExecutorConfig, "trust_remote_code", "lora"),
    "adapter settings": _between(ExecutorConfig, "lora", "capacity_policy"),
    "scheduling settings": _between(ExecutorConfig, "capacity_policy", "kv_cache_dtype"),
    "cache settings": _between(ExecutorConfig, "kv_cache_dtype", "max_attention_window"),
    "window settings": _between(ExecutorConfig, "max_attention_window", "enable_control"),
    "operating settings": _between(ExecutorConfig, "enable_control", "max_sessions"),
    "session settings": _between(ExecutorConfig, "max_sessions", "tensor_parallel"),
    "layout settings": _between(ExecutorConfig, "tensor_parallel", "prefill_replicas"),
    "transfer settings": _between(ExecutorConfig, "prefill_replicas", None),
    "request options": _between(SamplingConfig, "max_tokens", "chat_template_kwargs"),
    "chat options": _between(SamplingConfig, "chat_template_kwargs", "n"),
    "sequence options": _between(SamplingConfig, "n", "top_p_decay"),
    "steering options": _between(SamplingConfig, "top_p_decay", "logprobs"),
    "score options": _between(SamplingConfig, "logprobs", "draft_token_ids"),
    "draft options": _between(SamplingConfig, "draft_token_ids", "priority"),
    "scheduling options": _between(SamplingConfig, "priority", "no_logs"),
    "observing options": _between(SamplingConfig, "no_logs", "cache_salt"),
    "cache options": _between(SamplingConfig, "cache_salt", "lora_name"),
    "adapter options": _between(SamplingConfig, "lora_name", "prompt_embedding_table"),
    "input options": _between(SamplingConfig, "prompt_embedding_table", "embed"),
    "pooling options": _between(SamplingConfig, "embed", "open_session"),
    "session options": _between(SamplingConfig, "open_session", "data_parallel_rank"),
    "placing options": _between(SamplingConfig, "data_parallel_rank", None),
    "native inputs": _tensors("Input", NATIVE.inputs),
    "native outputs": _tensors("Output", NATIVE.outputs),
    "metrics": _metrics(),
    "operations": _operations(),
}


def refreshed(page: str) -> str:
    """Replaces the table under each `<!-- table: NAME -->` comment."""
    return re.sub(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*", lambda match: match[1] + TABLES[match[2]], page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a table is out of date")
    check_only = parser.parse_args().check

    pages = {path: path.read_text() for path in PAGES}
    unused = [name for name in TABLES if not any(f"<!-- table: {name} -->" in text for text in pages.values())]
    if unused:
        sys.exit(f"No page shows these tables: {', '.join(unused)}.")
    stale = [path for path, text in pages.items() if refreshed(text) != text]
    if check_only and stale:
        sys.exit(f"The tables in {', '.join(path.name for path in stale)} are out of date. Run docs/tables.py.")
    for path in stale:
        path.write_text(refreshed(pages[path]))


if __name__ == "__main__":
    main()
