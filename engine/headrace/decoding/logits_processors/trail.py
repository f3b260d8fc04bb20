"""A list of tokens that grows without copying, so that drafts and beams can share their beginnings."""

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
        """The number of tokens that it shares with the other trail, and its own tokens after those."""
        own = self
        token_ids = []
        while own.parent is not None and own is not other:
            if other is not None and other.length > own.length:
                other = other.parent
            else:
                token_ids.append(own.token_id)
                own = own.parent
        token_ids.reverse()
        return own.length, token_ids
