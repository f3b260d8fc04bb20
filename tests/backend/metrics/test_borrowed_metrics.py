"""The other backends' metrics, and the dashboard."""

import json
import re
from pathlib import Path

from support.checkpoints import COUNTING
from support.serving import eventually, rows

DASHBOARD = Path(__file__).parents[3] / "monitoring/grafana/headrace.json"


def test_tensorrt_llms_gauges_follow_the_engine(gpt2):
    def gauge(topic, **label):
        return gpt2.metric(f"{topic}_metrics", "nv_trt_llm_", model="tensorrt_llm", version="1", **label)

    gpt2.await_idle()
    call = gpt2.call("tensorrt_llm_bls", **rows(text_input=COUNTING, max_tokens=1000, stream=True))
    eventually(lambda: gauge("inflight_batcher", inflight_batcher_specific_metric="generation_requests") == 1)
    assert [gauge("request", request_type=kind) for kind in ("active", "scheduled", "waiting", "max")] == [1, 1, 0, 128]
    assert 0 < gauge("kv_cache_block", kv_cache_block_type="fraction") < 1
    assert gauge("runtime_memory", memory_type="cpu") > 2**27
    call.cancel()
    gpt2.await_idle()
    assert gauge("request", request_type="active") == 0
    assert gauge("kv_cache_block", kv_cache_block_type="free") == gauge("kv_cache_block", kv_cache_block_type="max")
    assert gauge("general", general_type="iteration_counter") > 0


def test_token_counts_and_buckets(gpt2):
    def read():
        gpt2.await_idle()
        lengths = [
            gpt2.metric(f"{side}_token_len_sum", "nv_llm_", response_metric_type=f"total_{side}_tokens")
            for side in ("input", "output")
        ]
        names = (
            "prompt_tokens_total",
            "generation_tokens_total",
            "time_per_output_token_seconds_count",
            "request_params_n_sum",
        )
        return lengths + [gpt2.metric(name, "vllm:", model="vllm_model") for name in names]

    before = read()
    gpt2.generate("ensemble", text_input=COUNTING, max_tokens=5)
    gpt2.generate("vllm_model", text_input=COUNTING, max_tokens=10, temperature=0)
    assert [now - then for now, then in zip(read(), before, strict=True)] == [8, 5, 8, 10, 9, 1]
    buckets = [labels["le"] for name, labels, _ in gpt2.scrape() if name == "vllm:request_prompt_tokens_bucket"]
    assert buckets == ["1", "2", "5", "10", "20", "50", "100", "200", "500", "1000", "+Inf"]


def test_the_engines_metrics_appear_once(gpt2):
    gpt2.await_idle()
    assert [labels["model"] for name, labels, _ in gpt2.scrape() if name == "headrace_requests_running"] == ["headrace"]


def test_the_dashboard_asks_only_for_series_and_labels_that_exist(gpt2):
    gpt2.await_idle()
    samples = gpt2.scrape()
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    assert len(queries) > 10
    for query in queries:
        selectors = re.findall(r"((?:headrace_|nv_|vllm:)\w+)(?:\{(.*?)\})?", query)
        grouped = {label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")}
        assert selectors, query
        for name, matchers in selectors:
            wanted = dict(re.findall(r'(\w+)="(.*?)"', matchers))
            assert any(
                found == name and wanted.items() <= own.items() and grouped <= own.keys() for found, own, _ in samples
            ), query
