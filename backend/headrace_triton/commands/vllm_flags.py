"""vLLM's spellings of the flags. They mean what they mean in a vLLM `model.json`, so they derive from that table."""

import argparse
import json
import logging
from collections.abc import Callable
from typing import Any

from headrace.base.errors import StartupError
from headrace.base.messages import show
from headrace.protocol.media import MEDIA_LIMITS
from headrace_triton.configs.foreign import VLLM

logger = logging.getLogger(__name__)

_SHORT_FLAGS = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "data_parallel_size": "-dp"}
_SWITCHES = {
    "enable_prefix_caching",
    "enable_chunked_prefill",
    "async_scheduling",
    "enable_expert_parallel",
    "enable_log_requests",
    "enforce_eager",
    "disable_log_requests",
    "disable_custom_all_reduce",
    "use_v2_block_manager",
    "worker_use_ray",
    "disable_async_output_proc",
    "skip_tokenizer_init",
    "enable_lora",
    "enable_auto_tool_choice",
    "enable_prompt_tokens_details",
    "disable_log_stats",
    "disable_uvicorn_access_log",
}
_APPLIED = {name: option for name, option in VLLM.applied.items() if "." not in name}
_APPLIED["enable_log_requests"] = "log_requests"
UNUSED = (
    *(name for name in VLLM.unused if name.islower() and name not in ("served_model_name", *_APPLIED)),
    # Adapters and tools need no switch, and the formats of calls and reasoning are read from the chat template.
    "enable_lora",
    "enable_auto_tool_choice",
    "tool_call_parser",
    "reasoning_parser",
    "enable_prompt_tokens_details",
    "disable_log_stats",
    "disable_uvicorn_access_log",
    "uvicorn_log_level",
)
# Unlike the vLLM dialect, the other models follow the checkpoint's generation config, and take seeds from requests.
_REFUSED = {name: values for name, values in VLLM.refused.items() if "." not in name}
_REFUSED |= {"generation_config": ("auto",), "seed": ("0",)}


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Adds flags that `--help` does not list. Those that have an equivalent set its option."""
    for name, option in _APPLIED.items():
        if name != option:
            _add(parser, name, option, _converter(name))
    for name in (*UNUSED, *_REFUSED):
        _add(parser, name, f"vllm_{name}", str)
    parser.add_argument(
        "--lora-modules", dest="lora", action="extend", nargs="+", type=_adapter, help=argparse.SUPPRESS
    )
    _add(parser, "limit_mm_per_prompt", "vllm_media_limits", _media_limits)
    parser.add_argument("-q", dest="quantization", help=argparse.SUPPRESS)


def settle_vllm_flags(args: argparse.Namespace) -> None:
    """Converts vLLM's values of the flags that have one name in both, and accounts for the flags that set nothing."""
    for name, option in _APPLIED.items():
        if name == option and getattr(args, name) is not None:
            setattr(args, name, VLLM.convert(name, getattr(args, name)))
    for option, limit in (args.vllm_media_limits or {}).items():
        setattr(args, option, limit)
    if args.max_model_len in ("auto", "-1"):
        args.max_model_len = None  # By default, the length is what both the model and the KV cache allow.
    for name, accepted in _REFUSED.items():
        value = getattr(args, f"vllm_{name}")
        if value is not None and str(value).lower() not in accepted:
            raise StartupError(f"{_flag(name)} is {show(value)}, which Headrace does not support; remove it")
    if unused := [_flag(name) for name in UNUSED if getattr(args, f"vllm_{name}") is not None]:
        logger.info("these flags of vLLM have no effect here: %s", ", ".join(unused))


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add(parser: argparse.ArgumentParser, name: str, dest: str, convert: Callable[[str], Any]) -> None:
    flags = [_flag(name), _SHORT_FLAGS[name]] if name in _SHORT_FLAGS else [_flag(name)]
    if name in _SWITCHES:
        parser.add_argument(*flags, dest=dest, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    else:
        parser.add_argument(*flags, dest=dest, type=convert, help=argparse.SUPPRESS)


def _converter(name: str) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        try:
            return VLLM.convert(name, json.loads(text) if text.startswith("{") else text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{show(text)} cannot be applied") from None

    return convert


def _media_limits(text: str) -> dict[str, Any]:
    """Returns by Headrace's options the limits of a JSON object such as {"image": 2, "video": 0}."""
    try:
        return {MEDIA_LIMITS[kind]: limit for kind, limit in json.loads(text).items()}
    except (ValueError, KeyError, AttributeError):
        raise argparse.ArgumentTypeError(f"{show(text)} cannot be applied") from None


def _adapter(text: str) -> str:
    """vLLM takes NAME=PATH, or a JSON object with `name` and `path`."""
    if not text.startswith("{"):
        return text
    try:
        module = json.loads(text)
        return json.dumps({module["name"]: module["path"]})
    except (ValueError, KeyError):
        raise argparse.ArgumentTypeError(f"{show(text)} must be NAME=PATH, or JSON with a name and a path") from None
