"""Defines a linked list of tokens, which grows without copying, so that drafts and beams can share a prefix."""

from dataclasses import dataclass


@dataclass(slots=True, eq=False, repr=False)
class Trail:
    """`Trail()` is empty. Trails that are compared must have grown from the same empty one."""

    parent: "Trail | None" = None
    token_id: int = -1
    length: int = 0

    def after(self, token_id: int) -> "Trail":
        return Trail(self, token_id, self.length + 1)

    def since(self, other: "Trail | None") -> tuple[int, list[int]]:
        """Returns the length of the prefix that it shares with the other trail, and its tokens after that prefix."""
        node = self
        token_ids = []
        while node.parent is not None and node is not other:
            if other is not None and other.length > node.length:
                other = other.parent
            else:
                token_ids.append(node.token_id)
                node = node.parent
        token_ids.reverse()
        return node.length, token_ids
