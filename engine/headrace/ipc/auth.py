"""The secrets of TCP channels. ZeroMQ's CURVE admits only peers that know the secret, and encrypts the traffic."""

import functools
import hashlib
import ipaddress
import os
import secrets

from headrace.base.errors import StartupError

LOOPBACK = "127.0.0.1"
SECRET_VARIABLE = "HEADRACE_CLUSTER_SECRET"
_CHILD_SECRET_VARIABLE = "HEADRACE_FAMILY_SECRET"
_MIN_SECRET_LENGTH = 16


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address == "localhost"


def cluster_secret(address: str) -> str:
    """Returns the operator's secret for a channel at this address. Only on loopback may it be empty."""
    secret = os.environ.get(SECRET_VARIABLE, "")
    if len(secret) < _MIN_SECRET_LENGTH and (secret or not is_loopback(address)):
        raise StartupError(
            f"a channel at {address} needs {SECRET_VARIABLE}: "
            f"{_MIN_SECRET_LENGTH} or more characters, the same on every machine"
        )
    return secret


def inherited_secret(address: str) -> str:
    """Returns the secret for a channel to this process's parent, or to a rank that the same launcher started."""
    return os.environ.get(_CHILD_SECRET_VARIABLE) or cluster_secret(address)


def new_child_secret() -> tuple[str, dict[str, str]]:
    """Makes a secret for child processes, and the environment that passes it on. It keeps other local users out."""
    secret = secrets.token_hex()
    return secret, {_CHILD_SECRET_VARIABLE: secret}


@functools.cache
def server_keys(secret: str) -> tuple[bytes, bytes]:
    """Derives the server's public and private key from the secret.

    The public key authenticates clients too: CURVE never sends it, and a client cannot do the handshake without it.
    """
    import zmq.utils.z85

    private = zmq.utils.z85.encode(hashlib.scrypt(os.fsencode(secret), salt=b"headrace", n=2**12, r=8, p=1, dklen=32))
    return zmq.curve_public(private), private
