"""A tokenizer of your own. This one also squeezes the prompt's whitespace."""

import json
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils
from tokenizers import Tokenizer


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        parameters = json.loads(args["model_config"])["parameters"]
        self._tokenizer = Tokenizer.from_pretrained(parameters["tokenizer"]["string_value"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [pb_utils.InferenceResponse(self._convert(*request.inputs())) for request in requests]

    def _convert(self, tensor: Any) -> list[Any]:
        (value,) = tensor.as_numpy()[0]
        if tensor.name() == "TOKENS":
            return [pb_utils.Tensor("TEXT", np.array([[self._tokenizer.decode(value.tolist())]], object))]
        token_ids = self._tokenizer.encode(" ".join(value.decode().split())).ids
        return [
            pb_utils.Tensor("IDS", np.array([token_ids], np.int32)),
            pb_utils.Tensor("LENGTH", np.array([[len(token_ids)]], np.int32)),
        ]
