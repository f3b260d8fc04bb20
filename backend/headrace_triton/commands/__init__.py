"""The parts of the `headrace` command, whose entry point is `cli`.

`arguments` declares the flags, `sources` adds a config file and the environment to them, and `vllm_flags` adds vLLM's
spellings. The other modules are clients of a running server.
"""
