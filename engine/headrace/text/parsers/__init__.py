"""Splits a model's reply into reasoning, text and tool calls, as it streams.

`ReasoningSplitter` takes the reasoning out. What remains is the answer, in which `ToolCallParser` finds the calls of a
known format, or `ResponseTemplateParser` those that the checkpoint's `response_template` describes. `OutputParser` is
the public form of the first two, for plain text.
"""
