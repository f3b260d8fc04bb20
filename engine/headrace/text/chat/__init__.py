"""Turns chat messages into a prompt, and plans how the reply is parsed.

`ChatPrompts` is the entry point. It normalizes the messages, renders them with a `ChatTemplate`, and tokenizes the text
so that nothing a client writes becomes a control token (`escaping`, `control_tokens`). `TemplateConventions` finds out
how the template writes tool calls and reasoning, from which `plan_reply` makes a `ReplyPlan`.
"""
