"""The findings of a check, and its verdict."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from headrace.checking.cases import Difference


class Verdict(Enum):
    """Each value is the command's exit status."""

    PASS = 0
    FAIL = 1
    INCONCLUSIVE = 2


_OUTCOMES: dict[Verdict | None, str] = {Verdict.PASS: "ok", Verdict.FAIL: "DIFFERS"}


@dataclass(frozen=True)
class Precision:
    """One way to run the engine, and how far its outputs may then be from the library's in float32."""

    name: str
    limit: float
    is_exact: bool = False
    """If true, the limit holds at every position. Otherwise it holds for the median position."""

    def allows(self, difference: Difference) -> bool:
        return (difference.largest if self.is_exact else difference.median) <= self.limit


@dataclass(frozen=True)
class Finding:
    precision: Precision
    case: str
    difference: Difference | None = None
    verdict: Verdict | None = None
    """This is None for an input that Headrace refuses and the check can do without. A refusal is not a failure."""
    remark: str = ""


@dataclass
class Report:
    libraries: list[str]
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        verdicts = {finding.verdict for finding in self.findings}
        if Verdict.FAIL in verdicts:
            return Verdict.FAIL
        return Verdict.PASS if verdicts - {None} == {Verdict.PASS} else Verdict.INCONCLUSIVE

    def __str__(self) -> str:
        precisions = dict.fromkeys(finding.precision for finding in self.findings)
        sections = [self._table(precision) for precision in precisions]
        paragraphs = ["\n".join(lines) for lines in (*sections, self.notes, self._conclusion())]
        return "\n\n".join(filter(None, paragraphs))

    def _table(self, precision: Precision) -> Iterator[str]:
        width = max(len(finding.case) for finding in self.findings)
        judged = "largest" if precision.is_exact else "median"
        yield f"In {precision.name}, where the {judged} difference may be {precision.limit:.0e}:"
        yield f"  {'input':<{width}}  largest  median"
        for finding in self.findings:
            if finding.precision == precision:
                difference = finding.difference
                figures = f"{difference.largest:.1e}  {difference.median:.1e}" if difference else ""
                outcome = _OUTCOMES.get(finding.verdict, "not compared")
                remark = f": {finding.remark}" if finding.remark else ""
                yield f"  {finding.case:<{width}}  {figures:<16}  {outcome}{remark}"

    def _conclusion(self) -> Iterator[str]:
        largest: dict[str, float] = {}
        for finding in self.findings:
            if finding.difference:
                name = finding.precision.name
                largest[name] = max(largest.get(name, 0.0), finding.difference.largest)
        if largest:
            yield "Largest difference: " + "; ".join(f"{value:.1e} in {name}" for name, value in largest.items()) + "."
        libraries = " and ".join(self.libraries)
        verdicts = [finding.verdict for finding in self.findings]
        total = len(verdicts)
        if self.verdict is Verdict.FAIL:
            yield f"FAIL: {verdicts.count(Verdict.FAIL)} of {total} answers differ from those of {libraries}."
        elif self.verdict is Verdict.PASS:
            others = f" {verdicts.count(None)} more could not be compared." if None in verdicts else ""
            yield f"PASS: {verdicts.count(Verdict.PASS)} answers agree with those of {libraries}.{others}"
        else:
            yield f"INCONCLUSIVE: {total - verdicts.count(Verdict.PASS)} of {total} answers could not be compared."
