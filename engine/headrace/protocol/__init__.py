"""The plain data that passes between a frontend and the engine, which may be in different processes.

The engine describes its model with a `ModelInfo`. A frontend sends an `EngineRequest`, and gets `EngineOutput`s back.
`EngineLoad` reports how busy the engine is.
"""
