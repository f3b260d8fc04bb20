"""The log-probs of `headrace_kernels.scoring`, one task at a time on the host."""

import numpy as np
import torch

from headrace_kernels import ops, scoring
from headrace_kernels.batch import Batch, StepShape
from headrace_kernels.sampling import SETTINGS


def score(op: ops.Score, batch: Batch, shape: StepShape) -> None:
    for task in op.tasks[: shape.outputs].cpu().numpy().view(scoring.TASK)[:, 0]:
        output = int(task["output"])
        token = int(batch.output_tokens[output])
        row = int(batch.token_rows[token])
        settings = batch.settings[row].cpu().numpy().view(SETTINGS)[0]
        logits = (op.saved_logits if task["reads_saved"] else op.logits)[output].cpu().numpy()
        temperature = float(settings["temperature"])

        floor = -np.inf
        if task["is_truncated"]:
            floor = scoring.cutoff(logits, temperature, settings["min_p"], settings["top_k"], settings["top_p"])
        chosen = []
        if task["choice"] == scoring.CHOOSE_SAMPLED:
            chosen = [max(int(batch.sampled[output]), 0)]
            floor = np.fmin(floor, logits[chosen[0]])
        elif task["choice"] == scoring.CHOOSE_PROMPT:
            chosen = [int(batch.tokens[row, batch.positions[token] + 1]) % len(logits)]
        elif task["choice"] == scoring.CHOOSE_LIKELIEST:
            chosen = scoring.likeliest(op.logits[output].cpu().numpy(), task["num_chosen"])

        named = op.records[task["named_ids"] : task["named_ids"] + task["num_named"]].tolist()
        divisor = temperature if task["is_tempered"] and temperature else 1.0
        record = scoring.score_row(logits, divisor, floor, task["num_top"], named + chosen)
        words = torch.frombuffer(bytearray(record), dtype=torch.int32)
        op.records[task["record"] : task["record"] + len(words)] = words
