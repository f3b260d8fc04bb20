"""What Triton loads for `backend: "headrace"`. The rest is in the installed package."""

from headrace_triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
