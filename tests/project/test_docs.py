"""The docs and the committed files agree with the product."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from headrace import ExecutorConfig, SamplingConfig
from headrace.models.checkpoint import support
from headrace.models.loading import open_model
from headrace_triton.cli import main
from support.checkpoints import SMOLLM, assert_greedy, random_ids, write_tiny
from support.library import open_executor

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_the_committed_repository_and_backend_are_what_init_writes(tmp_path):
    assert main(["init", SMOLLM, str(tmp_path)]) == 0
    assert contents(tmp_path / "model_repository") == contents(ROOT / "model_repository")
    assert (tmp_path / "backends/headrace/model.py").read_text() == (ROOT / "backend/model.py").read_text()


def test_init_replaces_a_changed_config_only_when_forced(tmp_path):
    command, config = ["init", SMOLLM, str(tmp_path)], tmp_path / "model_repository/headrace/config.pbtxt"
    assert [main([*command, "--max-batch-size=3"]), main(command)] == [0, 1]
    assert '"3"' in config.read_text()
    assert main([*command, "--force"]) == 0
    assert '"3"' not in config.read_text()


def test_reference_tables_are_current():
    check = subprocess.run([sys.executable, ROOT / "docs/tables.py", "--check"], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr


def test_the_reference_has_every_option():
    reference = (ROOT / "docs/reference.md").read_text()
    options = (*ExecutorConfig.declared(), *SamplingConfig.declared())
    assert [option.name for option in options if f"| `{option.name}` |" not in reference] == []


def anchors(page):
    """Returns the anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (path or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\| \[.+?\]\((docs/.+?)\)", (ROOT / "README.md").read_text()))
    assert listed == {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")}


def test_the_python_example_runs():
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python-api.md").read_text(), re.DOTALL)
    assert "Paris" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_readmes_example_runs(smollm):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    program = program.replace("127.0.0.1:9000", smollm.openai)
    assert "Paris" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_the_example_family_runs_on_our_own_layers(tmp_path, monkeypatch):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.DOTALL)
    exec(program, module := {})
    monkeypatch.setitem(support.NATIVE, "arcee", module["describe"])
    prompt, model = random_ids(40, seed=0), write_tiny(tmp_path, "arcee", hidden_act="relu")
    assert open_model(str(model), ExecutorConfig().load_config).module is None
    with open_executor(model) as executor:
        assert_greedy(model, prompt, executor.generate(prompt, max_tokens=8).token_ids)


@pytest.mark.slow
def test_the_perf_analyzer_commands_run(gpt2):
    (commands,) = re.findall(r"```sh\n(run=.*?)```", (ROOT / "docs/performance.md").read_text(), re.DOTALL)
    script = f"PATH={Path(sys.executable).parent}:$PATH\n" + commands.replace("127.0.0.1:8001", gpt2.grpc)
    models = "headrace", "vllm_model", "tensorrt_llm"
    gpt2.await_idle()
    before = [gpt2.metric("requests_total", outcome="success", model=model) for model in models]
    report = subprocess.check_output(["sh", "-ec", script], text=True, cwd=ROOT, timeout=300)
    assert report.count("Concurrency: 4, throughput: ") == 4
    gpt2.await_idle()
    after = [gpt2.metric("requests_total", outcome="success", model=model) for model in models]
    assert [now - then for now, then in zip(after, before, strict=True)] == [16, 16, 32]
