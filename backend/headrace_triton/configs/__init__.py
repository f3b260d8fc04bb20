"""Triton model configs: written for a model, and read back when Triton loads one, whoever wrote it."""
