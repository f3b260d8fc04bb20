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
        ("temperature", "f4"),  # 0 is greedy
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("presence_penalty", "f4"),
        ("frequency_penalty", "f4"),
        ("top_k", "i4"),  # 0 is off
        ("counted_from", "i4"),  # the first position that presence and frequency count
        ("key_low", "u4"),
        ("key_high", "u4"),
    ]
)

# A 32-bit mixer: xor-shift by 16, multiply, by 15, multiply, by 16. Constants from Chris Wellons's lowbias32.
MIX_FIRST = 0x7FEB352D
MIX_SECOND = 0x846CA68B


def seed_keys(seed: int) -> tuple[int, int]:
    """Spreads a seed over two words, so that neighbouring seeds share no noise."""
    digest = hashlib.blake2b((seed % 2**64).to_bytes(8, "little"), digest_size=8).digest()
    return int.from_bytes(digest[:4], "little"), int.from_bytes(digest[4:], "little")
