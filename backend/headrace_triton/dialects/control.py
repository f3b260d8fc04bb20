"""The tensors of the control model."""

from headrace_triton.dialects.dialect import Dialect
from headrace_triton.dialects.tensors import ANY, ONE, Tensor

CONTROL = Dialect(
    "control",
    (
        Tensor("request", "STRING", ONE, "A JSON object with `op`, its arguments, and `token`", required=True),
        Tensor("tensors", "STRING", ONE, "A safetensors file, as bytes or in base64", binary=True),
    ),
    (Tensor("response", "STRING", ANY, "A JSON object"),),
)
