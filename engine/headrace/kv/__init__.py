"""Keeps the books of the paged KV cache. It imports no torch, and only plans the copies that the model runner makes.

`KvCacheManager` gives each sequence its block tables, and hashes full blocks for the prefix cache. Below it, `Tiers`
moves hashed blocks between the device's `BlockPool`, host memory and storage. Encoder-decoder models also have a
`CrossAttentionPool`.
"""
