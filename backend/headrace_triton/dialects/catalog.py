"""Every dialect, by the name that a model config's `dialect` parameter gives."""

from headrace_triton.dialects.control import CONTROL
from headrace_triton.dialects.native import NATIVE
from headrace_triton.dialects.tensorrt.core import TENSORRT_LLM
from headrace_triton.dialects.tensorrt.llm_api import LLM_API
from headrace_triton.dialects.tensorrt.processing import POSTPROCESSING, PREPROCESSING
from headrace_triton.dialects.tensorrt.text import BLS
from headrace_triton.dialects.vllm import VLLM

DIALECTS = {
    dialect.name: dialect
    for dialect in (NATIVE, TENSORRT_LLM, VLLM, BLS, LLM_API, PREPROCESSING, POSTPROCESSING, CONTROL)
}
"""Where models share an engine, the one whose dialect is first here reports the engine's own metrics."""
