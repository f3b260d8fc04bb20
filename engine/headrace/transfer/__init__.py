"""KV transfer for disaggregated prefill: moves a prompt's blocks from the engine that computed them to another.

Each engine has a `KvConnector`. On the prefill side, it puts a finished prompt's blocks into the `Outbox`, and the
request ends with a ticket. On the decode side, it fetches the blocks of a ticket before the request is scheduled.
"""
