"""The gateway, which serves OpenAI's and Anthropic's APIs as a client of Triton's native Headrace models.

It only translates. Chat templates, tools and grammars are the work of the engine's frontend.

A `Gateway` supervises worker processes that share one port. In a worker, an `Endpoint` reads each HTTP request into a
`Call`, a handler from `apis` turns that into requests for the `TritonClient`, and the `Catalog` says which model gets
them. Nothing here imports torch.
"""
