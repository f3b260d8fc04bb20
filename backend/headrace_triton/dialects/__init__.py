"""Translations between a Triton model's tensors and the engine's requests and results."""
