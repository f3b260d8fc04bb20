"""The rows of the batch. A wide request owns only some, and borrows more while no other request needs them."""

from collections.abc import Iterable

from headrace.scheduling.state import RequestState, Sequence

_MAX_OWNED_ROWS = 16


class RowPool:
    """A sequence without a row keeps its blocks. It runs once it gets a free row, or that of an idle sibling."""

    def __init__(self, num_rows: int, lends: bool) -> None:
        self.free = list(reversed(range(num_rows)))
        self.max_owned = min(_MAX_OWNED_ROWS, max(num_rows // 2, 2)) if lends else num_rows

    def is_wide(self, request: RequestState) -> bool:
        return request.params.num_sequences > self.max_owned

    def num_owned(self, request: RequestState) -> int:
        """Says how many rows the request needs to start, and keeps while it runs."""
        return min(len(request.unfinished), self.max_owned)

    def assign(self, request: RequestState) -> None:
        for sequence in request.unfinished[: self.max_owned]:
            _move_in(sequence, self.free.pop())

    def release(self, sequence: Sequence) -> None:
        """The row of a sequence that has ended passes to a sibling that has none."""
        row = sequence.row
        if row is None:
            return
        sequence.row = None
        if sequence.finish is not None and self.is_wide(sequence.request):
            for sibling in sequence.request.sequences:
                if sibling.row is None and sibling.is_resident and sibling.finish is None:
                    _move_in(sibling, row)
                    return
        self.free.append(row)

    def lend(self, request: RequestState, num_reserved: int) -> None:
        """Finds rows for the sequences of a wide request that have tokens to compute, and leaves some rows free."""
        # The first sequence keeps its row, since it stands for the request in reports.
        _, *others = unfinished = request.unfinished
        rowless = [sequence for sequence in unfinished if sequence.row is None and sequence.num_new_tokens]
        if not rowless:
            return
        idle = [
            sequence
            for sequence in others
            if sequence.row is not None and not sequence.steps_in_flight and not sequence.num_new_tokens
        ]
        for sequence in rowless:
            if len(self.free) <= num_reserved:
                if not idle:
                    return
                self.release(idle.pop())
            _move_in(sequence, self.free.pop())

    def borrowers(self, running: Iterable[RequestState]) -> list[Sequence]:
        """Returns the sequences whose rows can be taken back, once no step is in flight."""
        found = []
        for request in filter(self.is_wide, running):
            found += [sequence for sequence in request.unfinished if sequence.row is not None][self.max_owned :]
        return found


def _move_in(sequence: Sequence, row: int) -> None:
    sequence.row = row
    sequence.row_is_stale = True
