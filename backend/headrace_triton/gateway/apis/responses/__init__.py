"""OpenAI's Responses API.

`request` reads a body, `writer` builds the response and its events, and `handlers` runs it.
"""
