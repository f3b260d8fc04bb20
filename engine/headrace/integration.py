"""What a server needs to put the engine behind its own protocol. The Triton backend reaches the engine through this.

Besides this module, a server may import the plain types of `api`, `protocol` and `base`, and the command may import
`checking`. Nothing here imports torch.
"""

from headrace.engine.tracing_endpoint import traces_url
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.lists import embedding_request, list_window, reranking_request
from headrace.frontend.output_collector import OutputCollector
from headrace.frontend.output_size import max_output_bytes
from headrace.frontend.prompts import NO_CHAT_TEMPLATE
from headrace.ipc.auth import is_loopback
from headrace.ipc.followers import run_follower_rank
from headrace.ipc.launch import Launch
from headrace.kv.storage.opening import is_url
from headrace.models.checkpoint.files import (
    find_checkpoint,
    find_small_files,
    find_supported_config,
    has_chat_template,
    has_tokenizer,
    have_same_tokenizer,
    read_json,
)
from headrace.models.checkpoint.support import only_encodes
from headrace.service.client import EngineClient, EngineLost
from headrace.service.messages import ERRORS, Control, LoadReport, Refusal, Reply, StepOutputs, unpack_outputs

__all__ = [
    "ERRORS",
    "NO_CHAT_TEMPLATE",
    "Control",
    "EngineClient",
    "EngineLost",
    "InputProcessor",
    "Launch",
    "LoadReport",
    "OutputCollector",
    "Refusal",
    "Reply",
    "StepOutputs",
    "embedding_request",
    "find_checkpoint",
    "find_small_files",
    "find_supported_config",
    "has_chat_template",
    "has_tokenizer",
    "have_same_tokenizer",
    "is_loopback",
    "is_url",
    "list_window",
    "max_output_bytes",
    "only_encodes",
    "read_json",
    "reranking_request",
    "run_follower_rank",
    "traces_url",
    "unpack_outputs",
]
