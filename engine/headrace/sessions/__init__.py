"""Conversations that the engine remembers. No torch."""
