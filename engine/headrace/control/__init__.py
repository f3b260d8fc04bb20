"""Performs operations on a running engine, and makes their effects survive a restart.

`Controller` passes each `Operation` to its handler in `FlowControl`, `CacheControl`, `WeightControl` or
`InspectionControl`. In a server, `OperationLog` records the operations that have a lasting effect and replays them on a
new engine, where `Restorer` loads the recorded weights and keeps track of what could not be restored.
"""
