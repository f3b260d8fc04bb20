"""A server's API keys, each of which is a tenant. Only their digests are kept."""

import hashlib
import os
import re
from collections.abc import Iterable
from typing import Self

from headrace.base.errors import RequestError, StartupError
from headrace.base.tenants import ANONYMOUS, Tenant

KEY_VARIABLE = "HEADRACE_API_KEY"
DIGESTS_VARIABLE = "HEADRACE_API_KEY_DIGESTS"
"""`headrace serve` hands the keys' digests to Triton's models in this variable."""
AUTHORIZATION = "authorization"
"""The name of the header, and of the request parameter that it becomes."""


class AuthenticationError(RequestError):
    """The request has no valid API key."""


def split_keys(text: str) -> list[str]:
    """Commas and whitespace separate keys."""
    return text.replace(",", " ").split()


def check_key(key: str) -> str:
    """Returns the key if it is well formed. The error does not quote it."""
    if not re.fullmatch(r"[!-+\--~]{1,1024}", key):
        raise StartupError("an API key must have 1 to 1024 printable ASCII characters, and no space or comma")
    return key


def _digest(key: str) -> str:
    return hashlib.sha256(b"headrace api key " + key.encode(errors="backslashreplace")).hexdigest()


class ApiKeys:
    """Finds the tenant of a request by its key. It is false if the server has no keys."""

    def __init__(self, digests: Iterable[str]) -> None:
        distinct = set(digests)
        self._tenants = {digest: Tenant(digest, len(distinct)) for digest in distinct}

    @classmethod
    def of(cls, keys: Iterable[str]) -> Self:
        return cls(_digest(check_key(key)) for key in keys)

    @classmethod
    def from_environment(cls) -> Self:
        """A Triton model takes the keys that `headrace serve` has passed on, or else the operator's variable."""
        if DIGESTS_VARIABLE in os.environ:
            return cls(os.environ[DIGESTS_VARIABLE].split())
        return cls.of(split_keys(os.environ.get(KEY_VARIABLE, "")))

    def __bool__(self) -> bool:
        return bool(self._tenants)

    def environment(self) -> dict[str, str]:
        return {DIGESTS_VARIABLE: " ".join(sorted(self._tenants))}

    def tenant_of(self, authorization: object) -> Tenant:
        """Takes the value of the `Authorization` header, or None. Without keys, all callers are one tenant."""
        if not self._tenants:
            return ANONYMOUS
        if authorization is None:
            raise AuthenticationError("this server needs an API key; send the header 'Authorization: Bearer KEY'")
        scheme, _, key = str(authorization).strip().partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationError("the Authorization header must be 'Bearer KEY', with an API key of this server")
        # The time of this lookup can tell something about a digest, but nothing about a key.
        tenant = self._tenants.get(_digest(key.strip()))
        if tenant is None:
            raise AuthenticationError("the API key in the Authorization header is not one of this server's")
        return tenant
