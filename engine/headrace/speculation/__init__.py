"""Proposers of draft tokens. None can change an answer, since the verifier takes only what was sampled anyway."""
