"""Rewrites the docs' reference tables from the declarations in the source. Run it after changing one."""

import re
from collections.abc import Iterable
from pathlib import Path

from headrace import ExecutorConfig, SamplingConfig
from headrace.options import Option
from headrace_triton import metric_families
from headrace_triton.dialects.dialect import Tensor
from headrace_triton.dialects.native import NATIVE

PAGES = sorted(Path(__file__).parent.glob("*.md"))


def _table(header: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [header, "|".join(["---"] * (header.count("|") + 1)), *(" | ".join(map(str, row)) for row in rows)]
    return "".join(f"| {line} |\n" for line in lines)


def _options(options: list[Option]) -> str:
    def default(option: Option) -> str:
        return "" if option.default in (None, ()) else str(option.default).lower()

    return _table("Option | Takes | Default | Meaning", [(f"`{o.name}`", o.kind, default(o), o.help) for o in options])


def _tensors(title: str, tensors: Iterable[Tensor]) -> str:
    rows = [(f"`{one.name}`", f"{one.data_type} {list(one.dims)}", one.help) for one in tensors]
    return _table(f"{title} | Type | Meaning", rows)


def _metrics() -> str:
    families = [metric_families.OUTCOMES, *metric_families.ENGINE_FAMILIES.values(), *metric_families.HISTOGRAMS]
    rows = [(f"`{metric_families.PREFIX}{one.name}`", one.kind.lower(), one.help) for one in families]
    return _table("Metric | Kind | Meaning", rows)


TABLES = {
    "engine options": _options(ExecutorConfig.declared()),
    "request options": _options(SamplingConfig.declared()),
    "native inputs": _tensors("Input", NATIVE.inputs),
    "native outputs": _tensors("Output", NATIVE.outputs),
    "metrics": _metrics(),
}


def refreshed(page: str) -> str:
    return re.sub(r"(<!-- table: (.+) -->\n)(?:\|.*\n)*", lambda match: match[1] + TABLES[match[2]], page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text()))
