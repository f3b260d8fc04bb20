"""The dialects of NVIDIA's tensorrtllm_backend.

`core` is the model `tensorrt_llm`, which takes and gives token ids. `processing` has the tokenizer models that stand
before and after it in `ensemble`. `text` has that ensemble's wiring, and `tensorrt_llm_bls`. `llm_api` is NVIDIA's
model over its LLM API, which takes text.
"""
