"""transformers' `generate` in float32, as one padded batch. Answers each line of requests with their counts."""

import json
import sys
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM


def main(name: str) -> None:
    has_encoder = AutoConfig.from_pretrained(name).is_encoder_decoder
    model: Any = (AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM).from_pretrained(
        name, dtype=torch.float32
    )
    for line in sys.stdin:
        prompts, wanted = zip(*json.loads(line), strict=True)
        width = max(map(len, prompts))
        steps = max(wanted)
        token_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        output = model.generate(
            token_ids, attention_mask=mask, do_sample=False, min_new_tokens=steps, max_new_tokens=steps, pad_token_id=0
        )
        # A static batch runs until its longest answer ends. Only the tokens that were asked for count.
        print(json.dumps([min(count, output.shape[1] - (1 if has_encoder else width)) for count in wanted]), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
