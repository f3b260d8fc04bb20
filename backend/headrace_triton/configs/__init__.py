"""Triton model configs: written for a model, and read back when Triton loads one, whoever wrote it.

`read_config` gives a `ModelConfig`, with the model's dialect and its `Deployment`, which is a checkpoint and the
engine's options. `foreign` has the tables by which `translation` maps the settings of NVIDIA's backends to Headrace's.
`completion` adds the tensors that a config leaves out, and `writing` makes the configs of `headrace init`.
"""
