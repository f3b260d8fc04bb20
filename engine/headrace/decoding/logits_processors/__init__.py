"""Decides which tokens a request may sample next: biases, bans, grammars and the thinking budget.

A `LogitsProcessor` never touches logits. It has an immutable state for each sequence, and returns edits that the model
runner applies. `ProcessorFactory` builds one `ProcessorChain` for each request, whose `ChainState`s follow the
request's sequences, drafts and beams. The masks of grammars come from `grammar_workers`.
"""
