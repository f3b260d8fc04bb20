"""Proposes the draft tokens of speculative decoding.

A `Proposer` guesses what follows a sequence: from its grammar, from its own n-grams, by lookahead decoding, with a
draft head or with a smaller model. Each guess has a learned chance of being accepted. `Drafting` verifies those
whose chance is worth their share of a step's time. No proposer can change an answer, since the verifier in
`decoding.sampled` accepts only what was sampled anyway.
"""
