"""Proposes the draft tokens of speculative decoding.

A `Proposer` guesses what follows a sequence: from its own n-grams, by lookahead decoding, with Medusa's heads or with a
smaller model. `Drafting` decides when that is worth a try. No proposer can change an answer, since the verifier in
`decoding.sampled` accepts only what was sampled anyway.
"""
