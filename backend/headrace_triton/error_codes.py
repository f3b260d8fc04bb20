"""Reads an error's code from its message. A response on a gRPC stream has no field for the code."""

import re

# Headrace's models name the code in the message, unless the request is at fault.
_PREFIX = re.compile(r"(?:in ensemble '[^']*', )*(UNAVAILABLE|INTERNAL|CANCELLED): ")
_TRITON_IS_UNAVAILABLE = ("Server not ready", "Server is stopping", "Exceeds maximum queue size")


def read_error(message: str) -> tuple[str, str]:
    """Returns the name of Triton's code, and the message without that name."""
    if prefix := _PREFIX.match(message):
        return prefix[1], message[prefix.end() :]
    return "UNAVAILABLE" if message.startswith(_TRITON_IS_UNAVAILABLE) else "INVALID_ARG", message
