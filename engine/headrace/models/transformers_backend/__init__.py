"""Runs a decoder that has no family on transformers' own layers.

`loading.load_module` builds the module. If `probing` finds that Headrace's paged attention can serve it,
`TransformersModel` runs it. Otherwise `own_cache_probing` finds how it can go on from a cache of its own, and
`OwnCacheModel` runs it. Importing these modules is slow, since they import transformers' modeling code.
"""
