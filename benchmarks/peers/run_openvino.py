"""OpenVINO GenAI's continuous batching, at its default precisions. Answers each line of requests with their counts."""

import json
import sys

import numpy as np
import openvino
import openvino_genai


def _greedy(max_tokens: int) -> openvino_genai.GenerationConfig:
    config = openvino_genai.GenerationConfig()
    config.max_new_tokens = max_tokens
    config.ignore_eos = True
    config.do_sample = False
    return config


def main(folder: str) -> None:
    scheduling = openvino_genai.SchedulerConfig()
    # GiB
    scheduling.enable_prefix_caching = True
    scheduling.cache_size = 2
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU")
    precision = openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT").get_type_name()
    print(f"OpenVINO GenAI {openvino_genai.__version__} computes in {precision} here", file=sys.stderr)
    for line in sys.stdin:
        requests = json.loads(line)
        prompts = [openvino.Tensor(np.array([prompt], np.int64)) for prompt, _ in requests]
        results = pipeline.generate(prompts, [_greedy(max_tokens) for _, max_tokens in requests])
        print(json.dumps([len(result.m_generation_ids[0]) for result in results]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
