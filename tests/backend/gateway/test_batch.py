"""`headrace batch` and `headrace chat`, against a running server."""

import json
import subprocess

import pytest

from support.checkpoints import MINILM
from support.gateway import KEY, fetch
from support.launcher import HEADRACE
from support.serving import eventually


def row(number, **changes):
    body = {"model": "talker", "prompt": f"Row {number} ü", "max_tokens": 20, "temperature": 0}
    return json.dumps({"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body} | changes)


def command(gateway, folder):
    paths = folder / "in.jsonl", folder / "out.jsonl"
    return [*HEADRACE, "batch", *paths, f"--url=http://{gateway.openai}/v1", f"--api-key={KEY}", "--concurrency=16"]


def results(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_bad_row_gets_an_error_and_harms_no_other(gateway, tmp_path, encoding):
    bad = {
        "{": "line 2: the row is not valid JSON",
        "[]": "must be a JSON object",
        row(3, url="/v1/models"): "url must be one of",
        row(4, custom_id=None): "custom_id is required",
        row(5, body={"model": "talker", "prompt": "a", "stream": True}): "stream does not apply",
        row(6, body={"model": "nobody", "prompt": "a"}): "does not exist",
    }
    lines = [row(0), *bad, "", row(7, url="/v1/embeddings", body={"model": MINILM, "input": "a"})]
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), encoding, newline="")
    done = subprocess.run(command(gateway, tmp_path), capture_output=True, text=True, check=True)
    assert ("8/8" in done.stderr, "of which 6 have an error" in done.stdout) == (True, True)
    first, *failed, last = results(tmp_path)
    alone = fetch(gateway.openai, "/v1/completions", json.loads(row(0))["body"])[1]
    assert (first["custom_id"], first["error"], first["response"]["body"]["choices"]) == ("r0", None, alone["choices"])
    assert all(cause in result["error"]["message"] for cause, result in zip(bad.values(), failed, strict=True))
    assert len(last["response"]["body"]["data"][0]["embedding"]) == 384


def test_a_killed_run_goes_on_and_another_input_does_not_overwrite_it(gateway, tmp_path):
    """The run has more requests open than the queue holds."""
    output = tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join(map(row, range(150))))
    with subprocess.Popen(command(gateway, tmp_path)) as process:
        eventually(lambda: output.exists() and output.read_bytes().count(b"\n") > 2)
        process.kill()
    kept = output.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") < 149
    output.write_bytes(kept + b'\n{"id": "batch_req_')
    subprocess.run(command(gateway, tmp_path), check=True)
    assert output.read_bytes().startswith(kept)
    assert [(result["custom_id"], result["error"]) for result in results(tmp_path)] == [
        (f"r{n}", None) for n in range(150)
    ]

    whole = output.read_bytes()
    (tmp_path / "in.jsonl").write_text(row(1))
    refused = subprocess.run(command(gateway, tmp_path), capture_output=True, text=True)
    assert (refused.returncode, "choose another output" in refused.stderr, output.read_bytes()) == (1, True, whole)


def test_chat_keeps_the_conversation_until_it_is_cleared(gateway):
    chat = [
        *HEADRACE,
        "chat",
        f"--url={gateway.http}",
        f"--api-key={KEY}",
        "--max-tokens=3",
        "--system-prompt=Be brief.",
    ]
    printed = subprocess.check_output(chat, input="Hi\nAnd?\n/clear\nHi\n", text=True)
    messages = [{"role": "system", "content": "Be brief."}]
    answers = []
    for question in ("Hi", "And?"):
        messages.append({"role": "user", "content": question})
        answers.append(gateway.generate(messages=json.dumps(messages), max_tokens=3)["text_output"])
        messages.append({"role": "assistant", "content": answers[-1]})
    assert printed == "".join(f"{answer}\n" for answer in [*answers, answers[0]])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "Hi", "--name=all-MiniLM-L6-v2"], "only embeds"),
        (["generate", "Hi", "--name=all-MiniLM-L6-v2", "--max-tokens=3"], "only embeds"),
        (["control", "health", "--model=seer_control"], "--enable-control"),
    ],
)
def test_a_command_that_does_not_suit_the_server_says_why(gateway, arguments, cause):
    done = subprocess.run([*HEADRACE, *arguments, f"--url={gateway.http}", f"--api-key={KEY}"], capture_output=True)
    assert (done.returncode, cause in done.stderr.decode()) == (1, True)
