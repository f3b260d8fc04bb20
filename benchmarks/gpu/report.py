"""The report of `gpu_check.py`, in the form of a section of the docs."""

from collections import defaultdict
from dataclasses import dataclass, field

NOTE = "note"
"""A figure of this workload is a sentence about the run."""

Figure = tuple[str, str, float | str]
"""A figure is a workload, a contender, and its tokens a second."""

_GOALS = {("latency", "headrace"): 185, ("small", "headrace"): 20_000, ("throughput", "fp8"): 30_000}
_VARIANT_NAMES = {
    "headrace": "bfloat16",
    "fp8": "FP8 weights and KV",
    "int4": "4-bit weights",
    "deterministic": "`--deterministic`",
}
_UNKNOWN = "-"


@dataclass
class Report:
    stages: list[tuple[str, str, str, str, float]] = field(default_factory=list)
    """Each has a kind, a model, a dtype, an outcome and its seconds."""
    figures: list[Figure] = field(default_factory=list)

    @property
    def has_passed(self) -> bool:
        return all(outcome == "passed" for *_, outcome, _ in self.stages)

    def markdown(self) -> str:
        notes = dict.fromkeys(str(text) for workload, _, text in self.figures if workload == NOTE)
        stages = [
            [kind, model, dtype, outcome, f"{seconds:.0f}"] for kind, model, dtype, outcome, seconds in self.stages
        ]
        parts = [
            " ".join(["`python benchmarks/gpu_check.py` measured these on random weights.", *notes]),
            _table(
                ["Workload", "Headrace in", "Tokens a second", "Goal", "Times transformers", "Of the ceiling"],
                self._rows(),
            ),
            "transformers runs its continuous batching in bfloat16, and the ceiling is that of bfloat16 too.",
            _table(["Stage", "Model", "Type", "Outcome", "Seconds"], stages),
        ]
        return "\n\n".join(parts) + "\n"

    def _rows(self) -> list[list[str]]:
        speeds = defaultdict[str, dict[str, float]](dict)
        for workload, contender, speed in self.figures:
            if workload != NOTE:
                speeds[workload][contender] = float(speed)
        rows = []
        for workload, own in speeds.items():
            for variant in (variant for variant in _VARIANT_NAMES if variant in own):
                speed = own[variant]
                goal = _GOALS.get((workload, variant))
                rows.append(
                    [
                        f"`{workload}`",
                        _VARIANT_NAMES[variant],
                        f"{speed:,.0f}",
                        f"{goal:,}, {'met' if speed >= goal else 'missed'}" if goal else _UNKNOWN,
                        f"{speed / own['transformers']:.2f}" if "transformers" in own else _UNKNOWN,
                        f"{speed / own['ceiling']:.0%}" if "ceiling" in own else _UNKNOWN,
                    ]
                )
        return rows


def _table(heads: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])
