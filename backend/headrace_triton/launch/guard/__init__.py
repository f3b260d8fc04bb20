"""The guard that `serve` puts before Triton's gRPC port.

It follows HTTP/2 frame by frame without terminating it, so settings, pings and flow control stay between the client and
Triton. It ends the streams whose messages would crash or stall Triton. It also takes over cancels, deadlines and the
header `triton_grpc_error`, because Triton is not safe when a call ends while a model is responding.

A `GrpcConnection` reads a client's frames, a `MessageReader` checks each of its streams, `TritonCalls` passes them on,
and a `FrameRelay` carries Triton's frames back.
"""
