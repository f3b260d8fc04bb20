"""The types that users see, in Python and through the Triton backend.

`ExecutorConfig` configures an engine. A caller sends a `Request` with a `SamplingConfig`, and gets each `Result` in a
`Response`. An `Operation` controls a running engine.
"""
