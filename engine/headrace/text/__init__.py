"""Converts between text and token ids. It imports no torch.

`tokenization` encodes text within a `TokenLimit`. `Vocabulary` knows the bytes of each token, from which a
`Detokenizer` makes a sequence's text as it streams. `chat` turns messages into a prompt, and `parsers` splits a reply
into reasoning, text and tool calls.
"""
