"""Headrace as a Triton backend, and the `headrace` command. Importing it does not import torch.

Triton runs `model.TritonPythonModel` in a process for each model. There, `Intake` has a dialect parse each request and
submits it to the engine's process, and `Responder` turns the engine's outputs into responses. An `Exchange` is one
Triton request on that way. `cli` is the command, which runs Triton through `launch` and writes `configs`.
"""
