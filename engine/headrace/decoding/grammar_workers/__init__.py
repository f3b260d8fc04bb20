"""Runs llguidance in worker processes, so that a costly grammar can neither stall nor crash the engine.

In the engine, a `GrammarSession` holds one request's mask queries, and `GrammarWorkerPool` sends them to the
`GrammarWorker` of its grammar. `CompileQueue` decides which grammars compile next. On the other side, `fork_server`
forks each worker, which runs `serving` and `compiler` within `limits`. `wire` describes the messages between the two.
"""
