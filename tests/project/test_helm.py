"""The Helm chart renders what the server takes. The tests need `helm`."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from headrace_triton.commands.arguments import parse_arguments
from headrace_triton.metrics.families import ENGINE_FAMILIES

CHART = Path(__file__).parents[2] / "helm/headrace"
pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="it needs helm")


def test_the_chart_passes_lint_and_its_config_and_metrics_are_the_servers(tmp_path):
    values = "--set=apiKey.value=sesame,autoscaling.enabled=true,cache.create=true,config.max-model-len=4k"
    subprocess.run(["helm", "lint", "--strict", CHART, values], check=True)
    rendered = subprocess.check_output(["helm", "template", "llm", CHART, values], text=True)
    objects = {one["kind"]: one for one in yaml.safe_load_all(rendered)}
    assert rendered.count("sesame") == 1
    assert objects["Secret"]["stringData"] == {"api-key": "sesame"}
    (tmp_path / "config.yaml").write_text(objects["ConfigMap"]["data"]["config.yaml"])
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    args = parse_arguments(["serve", *(one.replace("/etc/headrace", str(tmp_path)) for one in container["args"])])
    assert (args.log_format, args.max_model_len) == ("json", "4k")
    metrics = {metric["pods"]["metric"]["name"] for metric in objects["HorizontalPodAutoscaler"]["spec"]["metrics"]}
    assert metrics < {family.name for family in ENGINE_FAMILIES}


def test_the_chart_does_not_render_without_a_key():
    refused = subprocess.run(["helm", "template", CHART], capture_output=True, text=True)
    assert (refused.returncode, "needs an API key" in refused.stderr) == (1, True)
