"""Prompts' log-probs from OpenVINO GenAI's continuous batching. Answers each line of prompts with them."""

import json
import sys

import numpy as np
import openvino
import openvino_genai


def main(folder: str) -> None:
    scheduling = openvino_genai.SchedulerConfig()
    config = openvino_genai.GenerationConfig()
    scheduling.cache_size = 2
    config.max_new_tokens = 0
    config.echo = True
    pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduling, "CPU")
    for line in sys.stdin:
        logprobs = []
        for index, prompt in enumerate(json.loads(line)):
            handle = pipeline.add_request(index, openvino.Tensor(np.array([prompt], np.int64)), config)
            while pipeline.has_non_finished_requests():
                pipeline.step()
            logprobs += handle.read_all()[0].generated_log_probs[1:]
        print(json.dumps(logprobs), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
