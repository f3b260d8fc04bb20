"""Tenants are callers that share a server and nothing else. This module says what each one's share of a limit is."""

from collections import Counter
from dataclasses import dataclass

from headrace.base.errors import UnavailableError


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str = ""
    """An opaque name that is derived from an API key. It is empty on a server without keys."""
    num_tenants: int = 1
    """How many tenants the server has, this one included."""

    def share_of(self, limit: int) -> int:
        """Returns this tenant's equal share of a limit. If there are more tenants than that, each still gets one."""
        if self.num_tenants == 1 or limit == 0:
            return limit
        return max(limit // self.num_tenants, 1)

    def salted(self, cache_salt: str | None) -> str | None:
        """Returns the salt of this tenant's block hashes.

        All names have the same length, so no `cache_salt` can produce the salt of another tenant.
        """
        if not self.name:
            return cache_salt
        return f"{self.name}{cache_salt or ''}"


ANONYMOUS = Tenant()


class OpenRequests:
    """Counts each tenant's open requests. It is not thread-safe.

    Each tenant owns an equal share of `max_queue_size`, which no other can fill. Beyond their shares, the tenants
    together may open `max_batch_size` more, so one that is alone can still fill the batch.
    """

    def __init__(self) -> None:
        self._counts = Counter[Tenant]()

    def add(self, tenant: Tenant) -> None:
        self._counts[tenant] += 1

    def remove(self, tenant: Tenant) -> None:
        self._counts[tenant] -= 1
        if not self._counts[tenant]:
            del self._counts[tenant]

    def has_room(self, tenant: Tenant, max_batch_size: int, max_queue_size: int) -> bool:
        if self._counts[tenant] < _queue_share(tenant, max_queue_size):
            return True
        excess = sum(max(count - _queue_share(other, max_queue_size), 0) for other, count in self._counts.items())
        return excess < max_batch_size

    def check_room(self, tenant: Tenant, max_batch_size: int, max_queue_size: int) -> None:
        if self.has_room(tenant, max_batch_size, max_queue_size):
            return
        limits = f"max_batch_size {max_batch_size} and max_queue_size {max_queue_size}"
        count = self._counts[tenant]
        if tenant.num_tenants == 1:
            raise UnavailableError(f"the queue is full: {count} requests are open, the limit for {limits}")
        raise UnavailableError(f"the queue is full: {count} requests of this API key are open, its share of {limits}")


def _queue_share(tenant: Tenant, max_queue_size: int) -> int:
    """Among several tenants, each needs at least one slot, or a full batch would shut it out."""
    return tenant.share_of(max_queue_size if tenant.num_tenants == 1 else max(max_queue_size, 1))
