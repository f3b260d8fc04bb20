"""Tensor, pipeline and expert parallelism.

In a sharded engine, rank 0 runs the scheduler and samples. Its `LeaderWorker` and `LeaderModelRunner` send each action
as a command through `Followers` to the other ranks, which run `headrace.startup.follower`. Within a step, the ranks
exchange tensors through the collectives of `DistributedShard`. `ExpertParallelTopology` is apart from all that: it
lets whole replicas share the experts of an MoE model.
"""
