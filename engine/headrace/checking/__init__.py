"""Implements `headrace check`, which compares Headrace's outputs for a checkpoint with those of its reference library.

A `Subject` is the checkpoint, and a `Suite` has the `Case`s for one library. `run.check` runs them at each `Precision`,
and returns a `Report`.
"""
