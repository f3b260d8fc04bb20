"""Runs a decoder that has no family on transformers' own layers, with Headrace's paged attention.

`loading.load_module` builds the module, `probing.describe_module` checks that it can be served, and `TransformersModel`
runs it. Importing these modules is slow, since they import transformers' modeling code.
"""
