"""Turns a request's images, video and audio into prompt embeddings, on threads beside the step loop.

`files` decodes a file in another process. For a decoder, transformers' `Processor` and `Tower` then do all that depends
on the model, and `splicing` puts the result into the prompt. `WhisperTower` makes the input of Whisper's encoder.
"""
