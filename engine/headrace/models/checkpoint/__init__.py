"""Finds and reads the files of a checkpoint: its weights, tokenizer, generation config and pooling config.

`files.find_checkpoint` gives the folder, which it downloads if need be. A `Checkpoint` reads tensors by name, and a
`WeightSource` reads them again after a sleep or an update. A setting that cannot be applied is refused by name.
"""
