"""Rewrites the docs' reference tables from the declarations in the source. Run it after changing one."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from headrace import ExecutorConfig, SamplingConfig
from headrace.api.operations import OPERATIONS
from headrace.base.options import Option, Options
from headrace_triton.configs import foreign
from headrace_triton.dialects import vllm
from headrace_triton.dialects.catalog import DIALECTS
from headrace_triton.dialects.native import NATIVE
from headrace_triton.dialects.tensorrt.tensors import OURS
from headrace_triton.dialects.tensors import Tensor
from headrace_triton.metrics import families

PAGES = sorted(Path(__file__).parent.glob("*.md"))


def _table(header: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [header, " | ".join(["---"] * (header.count("|") + 1)), *(" | ".join(map(str, row)) for row in rows)]
    return "".join(f"| {line} |\n" for line in lines)


def _options(options: list[Option]) -> str:
    def default(option: Option) -> str:
        return "" if option.default in (None, ()) else str(option.default).lower()

    return _table("Option | Takes | Default | Meaning", [(f"`{o.name}`", o.kind, default(o), o.help) for o in options])


def _between(declaration: type[Options], first: str, end: str | None) -> str:
    names = [option.name for option in declaration.declared()]
    return _options(declaration.declared()[names.index(first) : names.index(end) if end else None])


def _tensors(title: str, tensors: Iterable[Tensor]) -> str:
    rows = [(f"`{one.name}`", f"{one.data_type} {list(one.dims)}", one.help) for one in tensors]
    return _table(f"{title} | Type | Meaning", rows)


def _metrics() -> str:
    rows = [
        (f"`{one.name}`", one.kind.lower(), one.help)
        for one in (*families.OF_THE_MODEL, *families.OF_THE_ENGINE, families.of_experts(0), *families.of_replica(""))
    ]
    return _table("Metric | Kind | Meaning", rows)


def _operations() -> str:
    def arguments(kind: type[Options]) -> str:
        defaults = {one.name: "" if one.default is None else f" ({json.dumps(one.default)})" for one in kind.declared()}
        return ", ".join(f"`{name}`{default}" for name, default in defaults.items())

    return _table("Op | Does | Arguments", [(f"`{op}`", one.__doc__, arguments(one)) for op, one in OPERATIONS.items()])


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _refused() -> str:
    needs = [(one.needs, one.name) for dialect in DIALECTS.values() for one in dialect.inputs if one.needs]
    needs += [(feature, key) for key, (feature, _) in vllm.REFUSED_KEYS.items()]
    features = sorted({feature for feature, _ in needs}, key=str.lower)
    return _table(
        "Needs | Inputs and keys", [(one, _names(name for of, name in needs if of == one)) for one in features]
    )


def _settings(vocabulary: foreign.Vocabulary) -> str:
    rows = [(f"`{theirs}`", f"Sets `{ours}`") for theirs, ours in vocabulary.applied.items() if theirs != ours]
    rows.append((_names(vocabulary.unused), "Named in the log, and otherwise without effect"))
    rows.append((_names(vocabulary.refused), "Refused, unless the value asks for nothing"))
    return _table("Setting | Here", rows)


TABLES = {
    "refused inputs": _refused(),
    "added inputs": _tensors("Input", OURS),
    "TensorRT-LLM settings": _settings(foreign.TENSORRT),
    "LLM API settings": _settings(foreign.LLM_API),
    "vLLM settings": _settings(foreign.VLLM),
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
    return re.sub(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*", lambda match: match[1] + TABLES[match[2]], page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text()))
