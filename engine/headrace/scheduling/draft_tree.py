"""Draft tokens as a tree under a sequence's last token. A chain is a tree with one branch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

Path = tuple[int, ...]
"""The draft tokens that lead from the sequence's last token to a node."""

Branches = list[Sequence[int]]
"""Possible continuations of a sequence, with the likeliest first."""


@dataclass(frozen=True, slots=True)
class DraftTree:
    nodes: dict[Path, int] = field(default_factory=dict)
    """Each node's index, by the tokens that lead to it. A node follows its parent."""

    @classmethod
    def of(cls, branches: Iterable[Sequence[int]], max_nodes: int) -> "DraftTree":
        """Merges the branches in order, so that the first lies where plain decoding would put its tokens."""
        nodes: dict[Path, int] = {}
        for branch in branches:
            for depth in range(1, len(branch) + 1):
                if len(nodes) < max_nodes:
                    nodes.setdefault(tuple(branch[:depth]), len(nodes))
        return cls(nodes)

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def token_ids(self) -> list[int]:
        return [path[-1] for path in self.nodes]

    def tree_mask(self) -> list[int]:
        """For each node, bit i says that the node i + 1 before it is no ancestor."""
        paths = list(self.nodes)
        if not paths or len(paths[-1]) == len(paths):
            return [0] * len(paths)
        return [
            sum(1 << back for back, other in enumerate(reversed(paths[:index])) if path[: len(other)] != other)
            for index, path in enumerate(paths)
        ]


NO_DRAFT = DraftTree()


def valid_start(branch: Sequence[int], vocab_size: int) -> Sequence[int]:
    """A guess may be no token at all, or an id that stands for a prompt embedding or belongs to another vocabulary."""
    if min(branch) >= 0 and max(branch) < vocab_size:
        return branch
    return branch[: next(index for index, token_id in enumerate(branch) if not 0 <= token_id < vocab_size)]
