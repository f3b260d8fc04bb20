"""Decides which tokens each step computes. It imports no torch, so it runs under property tests without a model.

`Scheduler` holds a `RequestState` for each request, with one or more `Sequence`s. Each call of `Scheduler.schedule`
gives a `StepPlan`, whose `StepInput` tells the model runner what to compute. Only this package changes a sequence's
tokens and counters.
"""
