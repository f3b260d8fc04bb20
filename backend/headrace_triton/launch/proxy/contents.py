"""Checks the values in an inference request's JSON that Triton would mishandle."""

import math
import re
from collections.abc import Collection

from headrace.base.messages import show
from headrace_triton.launch.proxy.errors import bad_request
from headrace_triton.launch.proxy.outline import Member, Outline, decode_string

MAX_DIMENSIONS = 32
MAX_ELEMENTS = 2**31 - 1

_VALUE_BYTES = 4096
_STRING = re.compile(rb'\s*+("(?:[^"\\]|\\.)*+")')
_SHAPE = re.compile(rb"\s*+\[\s*+((?:\d{1,19}\s*+,?\s*+){0,%d}+)\]" % MAX_DIMENSIONS)
_TENSOR_DEPTH = 3


def check_inference(outline: Outline, reserved: Collection[str]) -> None:
    """`reserved` has the lowercase names of the parameters that the proxy sets."""
    for member in outline.members.values():
        if member.depth < _TENSOR_DEPTH and member.key.lower() in reserved:
            raise bad_request(f"{show(member.key)} cannot be a request parameter over HTTP; the server sets it")
        if member.depth == 1 and member.key == "id":
            match = _STRING.match(_start_of_value(outline, member))
            if match and decode_string(match[1]) is None:
                raise bad_request("the request id is not valid UTF-8")


def check_tensors(outline: Outline, can_classify: bool) -> None:
    """Checks the shapes and the requested outputs in the body of `/infer`."""
    for member in outline.members.values():
        if member.depth == _TENSOR_DEPTH and member.key == "shape":
            _check_shape(outline, member)
        # Triton divides by zero when it classifies an output of text.
        if member.depth == _TENSOR_DEPTH + 1 and member.key == "classification" and not can_classify:
            raise bad_request("classification is not supported for a model that may have outputs of text")


def _check_shape(outline: Outline, member: Member) -> None:
    """Triton allocates what a shape says before it looks at the data, and aborts if it cannot."""
    match = _SHAPE.match(_start_of_value(outline, member))
    if match is None:
        raise bad_request(f"an input's shape must be a list of up to {MAX_DIMENSIONS} integers from 0")
    shape = [int(size) for size in re.findall(rb"\d+", match[1])]
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise bad_request(f"an input's shape is {shape}; the limit is {MAX_ELEMENTS} elements")
    if (member.object_offset, "data") in outline.members and math.prod(shape) > outline.num_values:
        raise bad_request(f"an input's shape is {shape}, but its data has fewer elements")


def _start_of_value(outline: Outline, member: Member) -> bytes:
    return bytes(outline.text[member.value_offset : member.value_offset + _VALUE_BYTES])
