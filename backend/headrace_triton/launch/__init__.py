"""Runs a `tritonserver` in the foreground, for `headrace serve`.

`Launcher` writes a model repository into a `ScratchFolder`, and starts a `ServerProcess` from an `Installation`. Triton
listens on private sockets. The public `Endpoints` belong to `proxy` for HTTP and to `guard` for gRPC, which keep
harmful requests away from it.
"""
