"""The work on a request before and after the engine. It imports no torch, so it can run in Triton's processes.

`InputProcessor` validates and tokenizes a `Request` into an `EngineRequest`. The `OutputCollector` that it returns
detokenizes the engine's outputs into `Result`s.
"""
