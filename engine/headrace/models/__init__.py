"""Turns a Hugging Face checkpoint into a list of kernel calls.

`loading.open_model` is the entry point. It reads the files (`checkpoint`), translates the config into a `DecoderSpec`
(`families`), and returns a `Model`. The runner then builds a `Network` from that, on Headrace's own layers (`layers`)
or on those of transformers (`transformers_backend`).
"""
