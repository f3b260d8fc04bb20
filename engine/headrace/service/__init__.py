"""Runs the engine in a process of its own, which all frontends of one server share.

A frontend holds an `EngineClient`. The first one starts the supervisor, which starts the engine's process and restarts
it if it dies or hangs. There, `EngineServer` exchanges `messages` with the frontends on behalf of a `Service`: either
an `EngineService`, or the `Router` of `replicas`.
"""
