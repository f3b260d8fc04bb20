"""A limit on the memory that some objects hold together."""

import threading
import weakref
from collections import Counter


class Budget:
    """An object counts until it is garbage. Any thread may use the budget."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The garbage collector may give back a share while this thread takes one.
        self._used = Counter[str]()

    def take(self, owner: object, amount: int, limit: int, account: str = "") -> bool:
        """Counts the amount against an account, unless that would then exceed the limit."""
        with self._lock:
            if self._used[account] + amount > limit:
                return False
            self._used[account] += amount
        weakref.finalize(owner, self._give_back, account, amount)
        return True

    def _give_back(self, account: str, amount: int) -> None:
        with self._lock:
            self._used[account] -= amount
