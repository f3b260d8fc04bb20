"""Writes `model-types.md` from the report of the sweeps over model types and config keys. Run `make model-table`."""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import transformers

_PATHS = {
    "native": "Headrace's layers",
    "paged cache": "transformers' layers, on the paged cache",
    "own cache, chunks": "transformers' layers, on their own cache",
    "own cache, tokens": "transformers' layers, on their own cache, with a prompt in one piece",
    "own cache, none": "transformers' layers, computing the whole sequence in each step",
}
_REFUSED = "Nothing: they are refused by name"
_INTRODUCTION = """# Model types

`make model-table` writes this page. It shrinks each of the {total} causal model types of transformers {version} to a
tiny random checkpoint, and compares the logits with transformers' in float32, on prompts that pass the model's window
in chunks. Of those types, {served} are served, and none gives other logits. For a family on Headrace's layers, it also
changes each key of the config in turn. [Models](models.md) describes the paths, and names the real checkpoints that
were tested.

A refused type's tokens see later ones, or it needs more than token ids, or it cannot be built from a config alone. A
real checkpoint may take another path than its tiny version.

"""


def read_report(path: Path) -> tuple[dict[str, str], set[str]]:
    """Returns the path that each model type takes, and the types whose config keys were tried."""
    paths = {}
    with_keys = set()
    for case in ElementTree.parse(path).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            raise SystemExit(f"{case.get('name')} has failed")
        match = re.fullmatch(r"(\w+)\[(.+)\]", case.get("name", ""))
        if match and match[1] == "test_each_key_is_followed_or_refused_by_name":
            with_keys.add(match[2])
        elif match and match[1].startswith("test_a_model_type_"):
            outcome = case.find(".//property[@name='outcome']")
            paths[match[2]] = _REFUSED if outcome is None else _PATHS.get(outcome.get("value", ""), _REFUSED)
    return paths, with_keys


def page_of(paths: dict[str, str], with_keys: set[str]) -> str:
    rows = defaultdict[tuple[str, str], list[str]](list)
    for model_type, path in sorted(paths.items()):
        checks = "Logits, and each config key" if model_type in with_keys else "Logits"
        rows[path, "The error's text" if path == _REFUSED else checks].append(f"`{model_type}`")
    order = [*_PATHS.values(), _REFUSED]
    lines = ["| Runs on | Checked | Count | `model_type` |", "|---|---|---|---|"]
    for (path, checks), names in sorted(rows.items(), key=lambda row: (order.index(row[0][0]), -len(row[1]))):
        lines.append(f"| {path} | {checks} | {len(names)} | {', '.join(names)} |")
    served = sum(path != _REFUSED for path in paths.values())
    version = transformers.__version__.rpartition(".")[0]
    return _INTRODUCTION.format(total=len(paths), served=served, version=version) + "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, help="The JUnit report that pytest wrote")
    Path(__file__).with_name("model-types.md").write_text(page_of(*read_report(parser.parse_args().report)))


if __name__ == "__main__":
    main()
