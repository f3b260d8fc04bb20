"""Data parallelism and disaggregated prefill: several engines, each in a process of its own, behind one router.

`Router` sends each request to the replica that `ReplicaSelector` picks, and moves it to another if that one dies.
`ReplicaSet` starts and stops the `Replica`s, each of which restarts its own process and has a `ReplicaConnection` to
it. `ReplicaController` applies operations to all replicas.
"""
