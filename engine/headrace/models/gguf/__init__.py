"""Serves GGUF files.

`locating` finds a model's files. At their first use, `unpacking` writes a folder in the cache that looks like a Hugging
Face checkpoint: a config from `architectures`, a tokenizer from `vocabulary`, links to the files, and an `index` of
their tensors under transformers' names. `weights` reads tensors by that index, and `blocks` decodes them.
"""
