"""Turns a step's logits and sampled ids into a request's tokens, log-probs and finish reason. It imports no torch.

Each request has one `Decoding`: `SampledDecoding`, which also verifies drafts, `BeamSearch` or `PoolingDecoding`.
Before a step, it adds the edits of its `logits_processors` to the `SamplingMetadata`. After the step, it chooses
tokens, and has the scheduler append them. A `StopChecker` says where a sequence ends.
Grammars run in `grammar_workers`.
"""
