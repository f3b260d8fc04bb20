"""The parts of `serve` that need no server."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.base.errors import StartupError
from headrace_triton.api_keys import KEY_VARIABLE
from headrace_triton.launch.access import forwarding_arguments
from headrace_triton.launch.keys import read_keys
from headrace_triton.launch.proxy import bodies, outline
from headrace_triton.launch.proxy.bodies import Body, BodyLimit, BodyMemory, BodyReader
from headrace_triton.launch.proxy.errors import HttpError
from headrace_triton.launch.proxy.heads import Head

MIB = 2**20
NO_LIMIT = BodyLimit(2**40, "")
TEXTS = st.text('"\\[]{}:,aé\n', max_size=8)
VALUES = st.recursive(
    TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=20
)


def keys_of(value, depth=1):
    if isinstance(value, dict):
        return [found for key, inner in value.items() for found in [(key, depth), *keys_of(inner, depth + 1)]]
    if isinstance(value, list):
        return [found for inner in value for found in keys_of(inner, depth + 1)]
    return []


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(TEXTS, VALUES), st.integers(1, 40), st.booleans())
def test_the_outline_has_every_key_wherever_the_slices_fall(value, slice_bytes, escapes):
    text = json.dumps(value, ensure_ascii=escapes).encode()
    found = outline.Outline(memoryview(text + b" "))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outline, "_SLICE_BYTES", slice_bytes)
        asyncio.run(found.scan())
    assert [(member.key, member.depth) for member in found.members.values()] == keys_of(value)
    assert found.closing_offset == len(text) - 1


def test_full_memory_drops_the_largest_body_that_is_still_arriving():
    memory = BodyMemory(10 * MIB)
    waiting, hoarder, newcomer = (Body(memory, NO_LIMIT) for _ in range(3))
    waiting.append(bytes(5 * MIB))
    waiting.complete()
    hoarder.append(bytes(4 * MIB))
    newcomer.append(bytes(2 * MIB))
    assert [len(body.content) // MIB for body in (waiting, hoarder, newcomer)] == [5, 0, 2]
    with pytest.raises(HttpError, match="fill the limit of 10485760 bytes"):
        hoarder.append(b"a")
    waiting.discard()
    newcomer.append(bytes(8 * MIB))


def test_a_body_that_stops_arriving_times_out(monkeypatch):
    async def read():
        reader = asyncio.StreamReader()
        reader.feed_data(b"half")
        head = Head(b"POST", b"/", [(b"Content-Length", b"8")], is_http_1_0=False, keeps_alive=True)
        await BodyReader(reader, head, Body(BodyMemory(MIB), NO_LIMIT)).read()

    monkeypatch.setattr(bodies, "PATIENCE_SECONDS", 0.01)
    with pytest.raises(HttpError, match="behind the lowest rate"):
        asyncio.run(read())


def test_keys_come_from_flags_files_and_the_variable(tmp_path, monkeypatch):
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n\r\n  # a team\r\n t#wo  # Ada's\r\n")
    monkeypatch.setenv(KEY_VARIABLE, "three, four")
    assert read_keys(["zero"], [str(tmp_path / "keys")]) == ["zero", "one", "t#wo", "three", "four"]


@pytest.mark.parametrize(("content", "message"), [("# nobody\n", "has no API key"), ("top secret", "no space")])
def test_a_wrong_key_file_is_refused_without_being_quoted(tmp_path, content, message):
    (tmp_path / "keys").write_text(content)
    with pytest.raises(StartupError, match=message) as refusal:
        read_keys([], [str(tmp_path / "keys")])
    assert content not in str(refusal.value)


def test_the_operators_forward_pattern_is_kept():
    (argument,) = forwarding_arguments("grpc", ["--grpc-header-forward-pattern", "^x-"], has_keys=True, traces=True)
    names = "headrace_client|authorization|traceparent|tracestate"
    assert argument == f"--grpc-header-forward-pattern=(?i:^({names})$)|(?:^x-)"
