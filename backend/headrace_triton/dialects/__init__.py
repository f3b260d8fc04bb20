"""Translates between a Triton model's tensors and the engine's requests and results.

A `Dialect` is one such interface: Headrace's own, or that of one of NVIDIA's backends. It declares each `Tensor`, and
parses an `Incoming` row into a `ParsedRow`, which holds the `Request` and the function that renders its responses.
`catalog.DIALECTS` lists all dialects.
"""
