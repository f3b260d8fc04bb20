"""The pool of cross-attention blocks keeps inputs for reuse, but lets transcribed audio take no new memory."""

from headrace.kv.cross_attention import CrossAttentionPool


def test_a_disposable_input_is_found_again_until_a_new_one_takes_its_blocks():
    pool = CrossAttentionPool(capacity=100)
    pool.hold(b"text", 64)
    pool.release(b"text")
    blocks = pool.hold(b"audio", 96)
    pool.release(b"audio", is_disposable=True)
    assert pool.hold(b"audio", 96) == blocks
    assert not set(pool.hold(b"while it is held", 96)) & set(blocks)
    pool.release(b"audio", is_disposable=True)
    assert set(pool.hold(b"other audio", 96)) == set(blocks)
    assert (b"audio" in pool, b"text" in pool, pool.num_free) == (False, True, 94)
