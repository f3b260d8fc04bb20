"""The tensors of the control model."""

from headrace_triton.dialects.dialect import Dialect
from headrace_triton.dialects.tensors import ANY, ONE, Tensor

_INPUTS = (
    Tensor(
        "request",
        "STRING",
        ONE,
        "A JSON object that names the operation in `op`, and holds its arguments and the control `token`",
        required=True,
    ),
    Tensor(
        "tensors",
        "STRING",
        ONE,
        "A safetensors file for an operation that takes tensors. It may be raw bytes or base64",
        binary=True,
    ),
)
_OUTPUTS = (Tensor("response", "STRING", ANY, "The operation's report, as a JSON object"),)

CONTROL = Dialect("control", _INPUTS, _OUTPUTS)
