"""Headrace's own layers, which run every family that has a `DecoderSpec`.

A forward pass is recorded once as a list of kernel calls, and replayed in each step. Start with `stack.py`, which is
the model definition. Its layers are made of the modules in `attention.py`, `recurrent.py`, `mlp.py` and `moe.py`,
each of which loads, shards and records itself.
 `Decoder` and `Pooler` put a head on a `LayerStack`, `WeightLoader` reads its weights, and
`Shard` says which of them a rank holds.
"""
