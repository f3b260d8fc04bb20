"""Writes `model-types.md` from the reports of the sweeps over model types. Run `make model-table`."""

import argparse
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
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
_IMAGE_PATHS = {"native": "Headrace's layers", "transformers": "transformers' layers"}
_ENCODER_PATHS = {"native": "Headrace's layers", "transformers": "transformers' layers, one input at a time"}
_REFUSED = "Nothing: they are refused by name"
_TEXT_ONLY = "Text alone: an image is refused with the cause"
_UNTRIED = "Not tried: no tiny version of theirs could be built"
_PAGE = """# Model types

`make model-table` writes this page. It shrinks each model type of transformers {version} to a tiny random checkpoint,
and compares the results with transformers' in float32. **None gives other results.** A real checkpoint may take
another path than its tiny version. [Models](models.md) describes the paths, and names the real checkpoints tested.

## Causal language models

Of {causal.total} types, {causal.served} are served. Their prompts pass the model's window in chunks.
A refused type's tokens see later ones, or it needs more than token ids, or it cannot be built from a config alone.

{causal.table}

## Image-text models

Of {images.total} types, {images.tried} can be shrunk with their processor,
and {images.served} of those are served with images. Each gets a prompt with one image and a prompt with two.

{images.table}

## Encoders

Of {encoders.total} types, {encoders.tried} run on token ids alone when they are shrunk,
and {encoders.served} of those are served. Each is tried as an embedder, as a classifier of texts and
as a classifier of tokens, where it has those heads.

{encoders.table}
"""


@dataclass
class Sweep:
    """The model types that one test has tried."""

    paths: Mapping[str, str]
    """The words for each outcome in which a type is served."""
    outcomes: dict[str, str] = field(default_factory=dict)

    def add(self, model_type: str, case: ElementTree.Element) -> None:
        recorded = case.find(".//property[@name='outcome']")
        outcome = "" if recorded is None else recorded.get("value", "")
        if case.find("skipped") is not None:
            self.outcomes[model_type] = _UNTRIED
        elif outcome.startswith("text only"):
            self.outcomes[model_type] = _TEXT_ONLY
        else:
            self.outcomes[model_type] = self.paths.get(outcome, _REFUSED)

    @property
    def total(self) -> int:
        return len(self.outcomes)

    @property
    def tried(self) -> int:
        return sum(outcome != _UNTRIED for outcome in self.outcomes.values())

    @property
    def served(self) -> int:
        return sum(outcome in self.paths.values() for outcome in self.outcomes.values())

    @property
    def table(self) -> str:
        lines = ["| Runs on | Count | `model_type` |", "|---|---|---|"]
        for path in (*self.paths.values(), _TEXT_ONLY, _REFUSED, _UNTRIED):
            if names := sorted(name for name, outcome in self.outcomes.items() if outcome == path):
                lines.append(f"| {path} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |")
        return "\n".join(lines)


def page_of(reports: list[Path]) -> str:
    causal = Sweep(_PATHS)
    images = Sweep(_IMAGE_PATHS)
    encoders = Sweep(_ENCODER_PATHS)
    by_test = {"test_a_model_type_": causal, "test_an_image_text_type_": images, "test_an_encoder_type_": encoders}
    for case in (case for report in reports for case in ElementTree.parse(report).iter("testcase")):
        name = case.get("name", "")
        if case.find("failure") is not None or case.find("error") is not None:
            raise SystemExit(f"{name} has failed")
        for prefix, sweep in by_test.items():
            if match := re.fullmatch(rf"{prefix}\w+\[(.+)\]", name):
                sweep.add(match[1], case)
    version = transformers.__version__.rpartition(".")[0]
    return _PAGE.format(version=version, causal=causal, images=images, encoders=encoders)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", type=Path, nargs="+", help="The JUnit reports that pytest wrote")
    Path(__file__).with_name("model-types.md").write_text(page_of(parser.parse_args().reports))


if __name__ == "__main__":
    main()
