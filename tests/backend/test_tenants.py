"""One server with two API keys and tight limits. Each key is a tenant that can neither see nor crowd out the other."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from support.adapters import as_tensors, write_adapter
from support.checkpoints import random_ids
from support.launcher import HEADRACE
from support.serving import ENDLESS, Server, eventually, joined, rows

KEYS = ("key-of-the-miller", "key-of-the-weaver")
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
# The server gets a /dev/shm of 20 MB in a mount namespace of its own.
SMALL_SHM = ("unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=20m tmpfs /dev/shm && exec "$@"', "sh", *HEADRACE)
HAS_NAMESPACES = bool(shutil.which("unshare")) and (
    subprocess.run([*SMALL_SHM[:6], "true"], capture_output=True).returncode == 0
)
REQUESTS = {
    "headrace": {"text_input": "a", "parameters": {"max_tokens": 1}},
    "headrace_unary": {"text_input": "a", "parameters": {"max_tokens": 1}},
    "vllm_model": {"text_input": "a"},
    "ensemble": rows(text_input="a", max_tokens=1),
    "tensorrt_llm_bls": rows(text_input="a", max_tokens=1),
    "tensorrt_llm": rows(input_ids=[5], input_lengths=1, request_output_len=1),
    "preprocessing": rows(QUERY="a", REQUEST_OUTPUT_LEN=1),
    "postprocessing": {"TOKENS_BATCH": [[[5]]], "SEQUENCE_LENGTH": [[1]]},
    "headrace_control": {"request": json.dumps({"op": "loads"})},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, chatting):
    folder = tmp_path_factory.mktemp("tenants")
    for seed in range(3):
        write_adapter(folder / f"adapter{seed}", chatting, seed=seed, spread=0.5)
    return folder


@pytest.fixture(scope="module")
def keyed(chatting, folder):
    limits = "--max-batch-size=2", "--max-queue-size=4", "--max-sessions=4", "--max-request-bytes=1MiB"
    caches = f"--storage={folder / 'store'}", "--storage-prefetch-policy=wait", f"--lora=7={folder / 'adapter0'}"
    records = "--log-requests", "--log-prompts", f"--request-dump-folder={folder / 'dumps'}"
    flags = *limits, *caches, *records, "--max-logits-bytes=30000000", "--enable-control", "--threads=1"
    program = SMALL_SHM if HAS_NAMESPACES else HEADRACE
    with Server(chatting, *flags, *(f"--api-key={key}" for key in KEYS), program=program) as server:
        yield server


@pytest.fixture
def miller(keyed):
    yield keyed.with_key(KEYS[0])
    keyed.await_idle()


@pytest.fixture
def weaver(keyed):
    return keyed.with_key(KEYS[1])


def over_http(inputs):
    return {name: value if name == "parameters" else np.ravel(value).tolist() for name, value in inputs.items()}


@pytest.mark.parametrize("model", REQUESTS)
def test_every_model_needs_a_key_over_grpc_and_http(keyed, miller, model):
    inputs = REQUESTS[model]
    for client in (keyed, keyed.with_key("key-of-nobody")):
        (response,) = client.call(model, **inputs).rest()
        assert "API key" in response["error"]
        assert "key-of" not in response["error"]
        status, answer = client.post(model, **over_http(inputs))
        assert (status, "API key" in answer["error"]) == (401, True)
    assert not any("error" in response for response in miller.call(model, **inputs).rest())
    miller.generate(model, **over_http(inputs))


def test_infer_needs_a_key_while_health_and_metrics_do_not(keyed, miller):
    body = {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}]}
    body["parameters"] = {"max_tokens": 1}
    assert keyed.fetch("/v2/models/headrace_unary/infer", body)[0] == 401
    assert miller.fetch("/v2/models/headrace_unary/infer", body)[0] == 200
    with pytest.raises(InferenceServerException, match="API key"):
        keyed.infer("headrace_unary", text_input="a")
    assert miller.infer("headrace_unary", text_input="a", sampling_parameters='{"max_tokens": 1}')["output_ids"]
    assert [keyed.fetch(path)[0] for path in ("/v2/health/ready", "/v2/models/headrace/ready")] == [200, 200]
    assert keyed.scrape()


def test_tenants_share_no_blocks_in_memory_or_in_storage(miller, weaver):
    def cached(client, **options):
        answer = client.generate(input_ids=random_ids(100, seed=1), max_tokens=1, return_metrics=True, **options)
        return json.loads(answer["request_metrics"])["cached_tokens"]

    def only_storage_has_blocks():
        miller.operate("detach_storage")  # This waits for the writes.
        miller.operate("flush_cache")
        miller.operate("attach_storage")

    cached(miller)
    assert cached(miller)["device"] == 96
    assert not any(cached(weaver).values())
    cached(miller, cache_salt="s")
    only_storage_has_blocks()
    assert not any(cached(weaver, cache_salt="s").values())
    assert cached(miller, cache_salt="s")["storage"] == 96


def with_adapter(client, task_id, folder=None):
    tensors = as_tensors(folder) if folder else {}
    (response,) = client.call(input_ids=[5, 6, 7], parameters=GREEDY | {"lora_task_id": task_id}, **tensors).rest()
    return response.get("error") or response["output_ids"]


def test_adapter_ids_belong_to_their_tenant(miller, weaver, folder):
    own = with_adapter(miller, 1, folder / "adapter1")
    assert "lora_task_id 1 is unknown" in with_adapter(weaver, 1)
    other = with_adapter(weaver, 1, folder / "adapter2")
    assert other != own
    assert [with_adapter(miller, 1), with_adapter(weaver, 1)] == [own, other]


def test_a_request_cannot_replace_the_operators_adapter(miller, weaver, folder):
    before = with_adapter(weaver, 7)
    assert "an adapter of the server's operator" in with_adapter(miller, 7, folder / "adapter1")
    assert [with_adapter(miller, 7), with_adapter(weaver, 7)] == [before, before]
    assert with_adapter(miller, 8, folder / "adapter0") == before


def endless_with_id(client, request_id):
    inputs = rows(input_ids=[5], input_lengths=1, request_output_len=10**5, streaming=True)
    call = client.call("tensorrt_llm", request_id=request_id, **inputs)
    assert "error" not in call.next()
    return call


def stop(client, request_id):
    inputs = rows(input_ids=[0], input_lengths=0, request_output_len=0, stop=True)
    return client.call("tensorrt_llm", request_id=request_id, **inputs).rest()[0].get("error")


def test_a_stop_ends_only_its_own_tenants_request(miller, weaver):
    own, other = endless_with_id(miller, "1"), endless_with_id(weaver, "1")
    assert stop(miller, "1") is None
    own.rest()
    assert stop(miller, "1") is None
    assert miller.operate("loads")["running"] == 1
    assert stop(weaver, "1") is None
    other.rest()


def test_a_stop_that_could_mean_two_requests_is_refused(miller):
    first, second = endless_with_id(miller, "1"), endless_with_id(miller, "1")
    assert "2 open requests have the id '1'" in stop(miller, "1")
    assert miller.operate("loads")["running"] == 2
    first.cancel()
    eventually(lambda: miller.operate("loads")["running"] == 1)
    assert stop(miller, "1") is None
    second.rest()


def test_each_tenant_has_its_own_share_of_the_sessions(miller, weaver):
    ids = [miller.generate(open_session=True)["session_id"] for _ in range(2)]
    assert "its share of max_sessions" in miller.post(open_session=True)[1]["error"]
    for options in ({"text_input": "a", "max_tokens": 1}, {"close_session": True}):
        assert "session_id is unknown" in weaver.post(session_id=ids[0], **options)[1]["error"]
    assert weaver.generate(open_session=True, close_session=True)["session_id"]
    for session_id in ids:
        assert miller.generate(session_id=session_id, text_input="a", max_tokens=1, close_session=True)["session_turn"]
    miller.generate(open_session=True, close_session=True)


def test_a_flood_fills_only_its_own_share_of_the_queue_and_gives_way(miller, weaver):
    urgent = ENDLESS | {"sampling_parameters": json.dumps({"priority": -100})}
    flood = [miller.call(**urgent) for _ in range(4)]
    eventually(lambda: miller.operate("loads")["queue"]["open"] == 4)
    assert "UNAVAILABLE: the queue is full: 4 requests of this API key" in miller.call(**urgent).rest()[0]["error"]
    assert len(weaver.generate(input_ids=[5], **GREEDY)["output_ids"]) == 12
    assert miller.operate("loads")["queue"]["open"] == 4
    for call in flood:
        call.cancel()


def test_the_size_of_a_request_counts_its_parameters(miller):
    (response,) = miller.call("tensorrt_llm", parameters={"note": "a" * 12_000_000}, **REQUESTS["tensorrt_llm"]).rest()
    assert "max_request_bytes" in response["error"] or "shared memory" in response["error"]
    (response,) = miller.call("tensorrt_llm", parameters={"note": "a" * 1_100_000}, **REQUESTS["tensorrt_llm"]).rest()
    assert "the limit is 1048576 (max_request_bytes)" in response["error"]


def test_the_size_of_an_answer_counts_its_log_probs(miller):
    prompt = random_ids(5000, seed=2)
    error = miller.post(input_ids=prompt, prompt_logprobs=100, max_tokens=1)[1]["error"]
    assert "prompt_logprobs could give 129254144 bytes; the limit is 30000000 (max_logits_bytes)" in error
    assert "logprobs could give" in miller.post(input_ids=[5], logprobs=100, max_tokens=5000)[1]["error"]
    assert miller.generate(
        input_ids=[5], logprobs=100, stop_token_ids=5, sampling_parameters='{"allowed_token_ids":[5]}'
    )
    two_rows = rows(input_ids=prompt * 4, input_lengths=20000, request_output_len=1, return_context_logits=True)
    (response,) = miller.call("tensorrt_llm", **{name: row * 2 for name, row in two_rows.items()}).rest()
    assert "the logits and log-probs of all rows could give" in response["error"]


@pytest.mark.skipif(not HAS_NAMESPACES, reason="it needs a mount namespace")
@pytest.mark.parametrize("model", ["headrace", "headrace_unary"])
def test_an_answer_that_shared_memory_cannot_hold_is_an_error(miller, model):
    def logits(count):
        options = {"max_tokens": count, "n": 2, "ignore_eos": True, "return_generation_logits": True}
        options |= {"return_context_logits": True}
        return miller.call(model, input_ids=[5] * 4 * count, parameters=options, outputs=names).rest()

    names = ["context_logits", "generation_logits"]
    assert "/dev/shm has no room for it" in logits(2500)[0]["error"]
    assert len(joined(logits(50), "context_logits")) == 200 * 258


def test_no_key_reaches_a_log_a_dump_a_label_or_a_process_list(keyed, miller, folder):
    miller.generate(text_input="a", max_tokens=1)
    miller.post(text_input="a", temprature=1)
    dumps = eventually(lambda: "".join(path.read_text() for path in (folder / "dumps").glob("*")))
    processes = [keyed.children()[0].parent(), *keyed.children()]
    listed = [str([one.cmdline(), one.environ()]) for one in processes]
    everything = "".join([keyed.log, dumps, str(keyed.scrape()), str(miller.operate("get_state")), *listed])
    assert "request {" in keyed.log
    assert "key-of" not in everything
