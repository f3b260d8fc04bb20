"""The step loop of one engine.

`EngineCore` schedules a step, launches it and commits its tokens, and is not thread-safe. `EngineLoop` runs it on one
thread, and takes requests, cancellations and calls from other threads between two steps. Before a request reaches the
core, `Sessions` may give it a history, and `RequestIntake` prepares its adapter, media and logits processors.
"""
