"""The guard that `serve` puts before Triton's gRPC port.

It follows HTTP/2 frame by frame without terminating it, so settings, pings, cancels and flow control stay between the
client and Triton. It only ends the streams whose messages would crash or stall Triton.

A `GrpcConnection` reads a client's frames, a `MessageReader` checks each of its streams, and a `FrameRelay` carries
Triton's frames back.
"""
