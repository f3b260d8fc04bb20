"""What the gateway's workers are told as they start."""

import msgspec

DEFAULT_PORT = 9000


class GatewaySettings(msgspec.Struct, frozen=True):
    triton: str
    """The gRPC target of Triton."""
    max_request_bytes: int
    drain_timeout: float
    log_requests: bool = False
    triton_models: tuple[str, ...] = ()
    """The native Triton models to serve. If it is empty, all that Triton has loaded are served."""
