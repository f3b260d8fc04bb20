"""Bookkeeping for the paged KV cache. No torch."""
