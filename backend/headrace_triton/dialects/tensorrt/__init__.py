"""The dialects of NVIDIA's tensorrtllm_backend."""
