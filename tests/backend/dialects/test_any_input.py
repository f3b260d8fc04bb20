"""Whatever a client sends, a dialect makes a job of it or names its fault. Triton checks only types and dimensions."""

import contextlib
import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from tritonclient.utils import triton_to_np_dtype

from headrace import RequestError, SamplingConfig
from headrace.api.operations import OPERATIONS
from headrace.ipc.codec import encode
from headrace.service import messages
from headrace_triton.configs.deployment import Deployment
from headrace_triton.configs.reading import ModelConfig
from headrace_triton.control import read_control
from headrace_triton.dialects.catalog import DIALECTS
from headrace_triton.dialects.dialect import Incoming
from headrace_triton.rows import find_list, read_row, split_list, split_rows
from support.checkpoints import write_speaking
from support.library import open_executor

SEEDED = settings(max_examples=600, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
OPTIONS = [option.name for option in SamplingConfig.declared()]
INNER_KEYS = ["role", "content", "type", "text", "json", "regex", "choice", "start", "end", "priority", "input", "5"]
INNER_KEYS += ["name", "function", "parameters", "pooling_params", "image_url", "duration_ms", "grammar"]
WORDS = st.sampled_from(["", "a", "user", "text", "1", "-1", "true", "nan", "1e999", "\ud800", "\0", "[", "required"])
NUMBERS = st.integers(-2, 5) | st.sampled_from([2**31, 2**63, 2**64, -(2**63) - 1, 10**400, 0.5]) | st.floats()
SCALARS = st.booleans() | NUMBERS | WORDS | st.text(max_size=5)
VALUES = st.recursive(
    st.none() | SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(INNER_KEYS), inner, max_size=3),
    max_leaves=6,
)
MESSAGES = st.lists(st.fixed_dictionaries({"role": WORDS, "content": VALUES}), max_size=2)
DOCUMENTS = st.dictionaries(st.sampled_from([*OPTIONS, "use_beam_search"]), VALUES, max_size=2) | MESSAGES | VALUES
STRINGS = DOCUMENTS.map(lambda value: json.dumps(value).encode()) | st.binary(max_size=5) | st.just(b"a")
PARAMETERS = st.just({}) | st.dictionaries(st.sampled_from([*OPTIONS, "stream", "id"]), SCALARS, max_size=2)
PLAIN = {"text_input": b"a", "QUERY": b"a", "input_ids": 5, "request_output_len": 2, "max_tokens": 2}


def dtype_of(tensor):
    return np.dtype(triton_to_np_dtype(tensor.data_type.replace("STRING", "BYTES")))


def any_array(tensor, batch):
    dtype, sizes = dtype_of(tensor), (st.integers(0, 3) if size < 0 else st.just(size) for size in tensor.dims)
    shapes = st.tuples(*map(st.just, batch), *sizes)
    if dtype == np.object_:
        return arrays(dtype, shapes, elements=STRINGS)
    return arrays(dtype, shapes) | arrays(dtype, shapes, elements=st.integers(0, 1 if dtype == np.bool_ else 3))


@st.composite
def requests(draw, dialect):
    """A sound one with a few tensors changed, since wholly random ones all fail at the first check."""
    batch = [draw(st.integers(1, 2))] * dialect.batched
    needed = [dialect.inputs[0], *(one for one in dialect.inputs if one.required)]
    tensors = {
        one.name: np.full([*batch, *map(abs, one.dims)], PLAIN.get(one.name, 1), dtype_of(one)) for one in needed
    }
    for tensor in draw(st.lists(st.sampled_from(dialect.inputs), min_size=1, max_size=3)):
        tensors[tensor.name] = draw(any_array(tensor, batch))
    return tensors


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with open_executor(write_speaking(tmp_path_factory.mktemp("any")), chat_template=template) as executor:
        yield executor


def take(config, frontend, tensors, parameters):
    list_name = find_list(config, tensors)
    for row in split_list(list_name, tensors, 0)[0] if list_name else split_rows(config, tensors):
        incoming = Incoming(read_row(config, row), parameters, config.settings, frontend)
        if transform := config.dialect.transform_for(incoming.inputs):
            transform(incoming)
        else:
            request = frontend.prepare(1, config.dialect.parse(incoming).request).request
            # A job that the engine could not read would end its process.
            messages.decode_to_engine(encode(messages.Submit([request])))


@pytest.mark.lengthy
@pytest.mark.parametrize("num_examples", [200, pytest.param(600, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "control"])
def test_a_request_is_valid_or_gets_a_named_error(executor, name, num_examples):
    dialect, outcomes = DIALECTS[name], set()
    config = ModelConfig(dialect, True, dialect.settings(), Deployment.of({"model": "any"}), {})

    @settings(SEEDED, max_examples=num_examples)
    @given(requests(dialect), PARAMETERS)
    def check(tensors, parameters):
        try:
            take(config, executor._input_processor, tensors, parameters)
            outcomes.add("valid")
        except RequestError as error:
            outcomes.add("named" if str(error) else "unnamed")

    check()
    assert outcomes == {"valid", "named"}


@pytest.mark.lengthy
def test_options_are_valid_or_get_a_named_error(executor):
    dialect = DIALECTS["native"]
    config = ModelConfig(dialect, True, dialect.settings(), Deployment.of({"model": "any"}), {})

    @settings(SEEDED, max_examples=3000)
    @given(st.dictionaries(st.sampled_from(OPTIONS), VALUES, min_size=1, max_size=2), st.booleans())
    def check(options, chats):
        texts = {"messages": [{"role": "user", "content": "a"}]} if chats else {"text_input": 1}
        texts["sampling_parameters"] = options
        with contextlib.suppress(RequestError):
            tensors = {name: np.array([json.dumps(value).encode()], object) for name, value in texts.items()}
            take(config, executor._input_processor, tensors, {})
            accepted.update(options)

    accepted = set()
    check()
    assert len(accepted) > len(OPTIONS) / 2  # or it would test only the first check


def test_an_operation_is_valid_or_gets_a_named_error():
    @settings(SEEDED, max_examples=25)
    @given(data=st.data(), tensors=st.none() | st.binary(max_size=4))
    def check(op, data, tensors):
        names = st.sampled_from(["op", "token", *(option.name for option in OPERATIONS[op].declared())])
        request = data.draw(st.dictionaries(names, VALUES, max_size=3).map(lambda own: {"op": op} | own) | VALUES)
        with contextlib.suppress(RequestError):
            accepted.add(messages.decode_to_engine(encode(read_control(1, json.dumps(request), tensors))).op)

    accepted = set()
    for op in OPERATIONS:
        check(op)
    assert len(accepted) > len(OPERATIONS) / 2
