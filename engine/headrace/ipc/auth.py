"""Who may use a channel over TCP: whoever knows its secret. ZeroMQ's CURVE checks that, and encrypts."""

import functools
import hashlib
import ipaddress
import os
import secrets

from headrace.base.errors import StartupError

LOOPBACK = "127.0.0.1"
SECRET_VARIABLE = "HEADRACE_CLUSTER_SECRET"
_FAMILY_VARIABLE = "HEADRACE_FAMILY_SECRET"
_SHORTEST = 16


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address == "localhost"


def cluster_secret(address: str) -> str:
    """The operator's, for a channel at this address. Loopback may go without."""
    secret = os.environ.get(SECRET_VARIABLE, "")
    if len(secret) < _SHORTEST and (secret or not is_loopback(address)):
        raise StartupError(
            f"a channel at {address} needs {SECRET_VARIABLE}: {_SHORTEST} or more characters, the same on every machine"
        )
    return secret


def inherited_secret(address: str) -> str:
    """For a channel to the process that started this one, or that a launcher started beside it."""
    return os.environ.get(_FAMILY_VARIABLE) or cluster_secret(address)


def new_family() -> tuple[str, dict[str, str]]:
    """A secret for children on this machine, which keeps its other users out, and their environment."""
    secret = secrets.token_hex()
    return secret, {_FAMILY_VARIABLE: secret}


@functools.cache
def server_keys(secret: str) -> tuple[bytes, bytes]:
    """Public and private. CURVE never sends the first, and a client cannot greet without it."""
    import zmq.utils.z85

    private = zmq.utils.z85.encode(hashlib.scrypt(os.fsencode(secret), salt=b"headrace", n=2**12, r=8, p=1, dklen=32))
    return zmq.curve_public(private), private
