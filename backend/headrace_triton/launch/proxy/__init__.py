"""The reverse proxy that `serve` puts before Triton's HTTP ports.

Triton's HTTP server takes bodies of any size, can be crashed by some requests, forwards no header of `/generate`, and
does not notice that a client has left. The proxy makes up for all four.

`Proxy` runs the event loop. A `Connection` reads a client's requests, `Policy` checks and rewrites each one, and a
`Relay` carries the response back from an `Upstream`.
"""
