"""What the three samplers share: a row's settings and the definition of its noise.

A sampler applies the penalties, then temperature, min-p, top-k and top-p, each to what the one before left.
Of the remaining tokens it takes the one with the largest `probability / noise`, where the noise is exponential
and depends only on (seed, position, token id). That draws from the exact distribution and keeps no state, so
batching, preemption and speculation cannot change a draw.
"""

import hashlib

import numpy as np

SETTINGS = np.dtype(
    [
        # A temperature of 0 is greedy.
        ("temperature", "f4"),
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        # A top-k of 0 keeps all tokens.
        ("top_k", "i4"),
        # This is the first position that the presence and frequency penalties count.
        ("counted_from", "i4"),
        ("key_low", "u4"),
        ("key_high", "u4"),
    ]
)

# A 32-bit mixer: xor-shift by 16, multiply, by 15, multiply, by 16. Constants from Chris Wellons's lowbias32.
MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B


def seed_keys(seed: int) -> tuple[int, int]:
    """Spreads a seed over two words, so that neighboring seeds share no noise."""
    digest = hashlib.blake2b((seed % 2**64).to_bytes(8, "little"), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")
