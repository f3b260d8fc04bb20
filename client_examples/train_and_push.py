"""Trains for one step, pushes the weights, and compares log-probs. Usage: train_and_push.py [HOST:PORT]

The server: headrace serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --enable-control
"""

import json
import os
import sys
import urllib.request
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from headrace.training import share_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(url: str = "127.0.0.1:8000") -> None:
    def post(model: str, **body: Any) -> Any:
        with urllib.request.urlopen(f"http://{url}/v2/models/{model}/generate", json.dumps(body).encode()) as answer:
            return json.load(answer)

    trainer = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(MODEL)("A headrace carries water to the wheel.", return_tensors="pt").input_ids

    def trainers_logprobs() -> torch.Tensor:
        logits: torch.Tensor = trainer(ids).logits[0, :-1]
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    def compare() -> None:
        answer = post("headrace", input_ids=ids[0].tolist(), max_tokens=0, prompt_logprobs=0)
        places = zip(json.loads(answer["prompt_logprobs"]), ids[0, 1:].tolist(), strict=True)
        served = torch.tensor([place[str(token_id)]["logprob"] for place, token_id in places])
        gap = (served - trainers_logprobs().detach()).abs().max()
        print(f"version {answer['weight_version']}: log-prob {served.sum():.3f}, off the trainer's by {gap:.5f}")

    compare()
    (-trainers_logprobs().mean()).backward()
    torch.optim.SGD(trainer.parameters(), lr=1e-3).step()
    with share_weights(trainer.state_dict()) as handles:
        request = {"op": "update_weights_from_handles", "handles": handles, "weight_version": "step-1"}
        post("headrace_control", request=json.dumps(request | {"token": os.environ.get("HEADRACE_CONTROL_TOKEN", "")}))
    compare()


if __name__ == "__main__":
    main(*sys.argv[1:])
