"""The model families that run on Headrace's own layers.

A family is a function from a transformers config to a `DecoderSpec`. `decoders.py` and `encoders.py` define the
families, and `configs.describe_decoder` picks one for a checkpoint. See docs/adding-a-family.md.
"""
