"""Builds an engine from a model and an `ExecutorConfig`. The layers below get only their own parts of that config.

Start reading at `engine.start_engine`. It checks the options, opens the device, loads the weights, sizes the KV pool,
and wires the scheduler and the worker into an `EngineCore`. `follower` is the program of the other ranks of a sharded
engine.
"""
