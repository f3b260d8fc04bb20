"""The reverse proxy that `serve` puts before Triton's HTTP ports.

Triton's HTTP server takes bodies of any size, can be crashed by some requests, forwards no header of `/generate`, and
does not notice that a client has left. The proxy makes up for all four.
"""
