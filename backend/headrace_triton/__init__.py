"""Headrace as a Triton backend, and the `headrace` command. Nothing here imports torch."""
