"""The model families that run on Headrace's own layers.

A family is a function from a transformers config to a `DecoderSpec`. It composes layers from the descriptions in
`modules.py`; start with `llama.py`. `decoders.py` and `encoders.py` list the families by model type, and
`configs.describe_decoder` picks one for a checkpoint. See docs/adding-a-family.md.
"""
