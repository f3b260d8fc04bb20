"""Runs steps on one device.

A `Worker` owns what an engine keeps there: the weights, the KV pool and the `ModelRunner`, which turns each `StepInput`
into kernel calls and a `StepOutput`. At the start, `load_network` loads the weights, and `plan_capacity` fits the batch
and the KV pool into the memory that is left.
"""
