"""MTP and EAGLE-3 heads guess what plain PyTorch says that they do, through every joint, and change no answer."""

import logging
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace import StartupError
from headrace.scheduling.plan import StepBuilder
from headrace.speculation.costs import FREE, StepCosts
from headrace.speculation.model_proposer import ModelProposer
from headrace_kernels.scoring import entries_of
from support.adapters import write_adapter
from support.checkpoints import random_ids, write_tiny
from support.families import MECHANISMS
from support.heads import Eagle3, Mtp, logits_after
from support.launcher import free_ports
from support.library import FORMS_SWEPT_ON_CUDA, open_executor, preemptions, request, run_together

pytestmark = pytest.mark.lengthy

PROMPTS = [random_ids(length, seed=length) for length in (27, 70, 5)]
# A random head is right only by chance, so both sides get few tokens to choose from.
FEW = [5, 7, 9]
ANSWER = {"max_tokens": 14, "ignore_eos": True, "allowed_token_ids": FEW}
TREE = [[0, 0, 0], [0, 1], [1, 0, 0], [1, 1, 0], [2]]
EVERY_DRAFT = {"max_draft_tokens": 3, "dtype": "float32"}


@pytest.fixture
def guesses(monkeypatch):
    """Collects each guess as the sequence's tokens, the guesses before it, its token and its log-prob."""
    seen = []
    children_of = ModelProposer._children_of

    def recording(self, tip, record, prices):
        token_id, logprob, _ = entries_of(record)[-1]
        seen.append((list(tip.sequence.token_ids), tip.node.path if tip.node else (), token_id, logprob))
        return children_of(self, tip, record, prices)

    monkeypatch.setattr(ModelProposer, "_children_of", recording)
    return seen


def assert_are_the_references(guesses, head, every=1):
    assert {len(path) for _, path, _, _ in guesses} >= {0, 1, 2}
    for token_ids, path, token_id, logprob in guesses[::every]:
        wanted = logits_after(head, token_ids, path).log_softmax(0)
        assert (token_id, logprob) == (wanted.argmax(), pytest.approx(wanted.max().item(), abs=2e-4)), (token_ids, path)


def record_drafts(monkeypatch):
    drafts = []
    add_draft = StepBuilder.add_draft

    def recording(builder, scheduled, draft):
        drafts.append(draft)
        add_draft(builder, scheduled, draft)

    monkeypatch.setattr(StepBuilder, "add_draft", recording)
    return drafts


def answers(folder, prompts=PROMPTS, asked=ANSWER, **options):
    with open_executor(folder, **options) as executor:
        return run_together(executor, [request(prompt, **asked) for prompt in prompts])


def tokens_of(results):
    return [result.token_ids for result in results]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("target"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def plain(target):
    return tokens_of(answers(target, speculation="none", dtype="float32"))


@pytest.fixture(scope="module")
def eagle(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eagle")
    return Eagle3(target, folder, token_ids=FEW), {"speculation": "eagle3", "draft_model": folder} | EVERY_DRAFT


@pytest.mark.parametrize("layout", ["authors", "specforge", "speculators"])
def test_each_layout_of_eagle3(target, plain, tmp_path, guesses, layout):
    head = Eagle3(target, tmp_path, layout)
    assert tokens_of(answers(target, speculation="auto", draft_model=tmp_path, **EVERY_DRAFT)) == plain
    assert_are_the_references(guesses, head, every=3)


@pytest.mark.parametrize("choices", [(), TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("form", FORMS_SWEPT_ON_CUDA)
def test_guesses_after_accepted_drafts_and_chunks(target, plain, eagle, guesses, form, choices):
    head, options = eagle
    options = options | {"max_draft_tokens": 10 if choices else 3, "max_num_tokens": 40, "overlap": bool(choices)}
    results = answers(target, kernels=form, eagle_choices=choices, **options)
    assert tokens_of(results) == plain
    assert sum(result.drafts.num_accepted for result in results) > (15 if choices else 3)
    assert_are_the_references(guesses, head)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        *((family, "cpu") for family in ("qwen3_5_text", "deepseek_v3", "glm4_moe")),
        ("qwen3_5_text", "reference"),
        *(pytest.param(family, "cpu", marks=pytest.mark.sweep) for family in ("qwen3_next", "glm_moe_dsa")),
        *(pytest.param(family, "cuda", marks=pytest.mark.sweep) for family in ("qwen3_5_text", "deepseek_v3")),
    ],
)
def test_a_checkpoints_mtp_head_is_used_by_default(tmp_path, guesses, family, form):
    changes = {"indexer_types": None} if family == "glm_moe_dsa" else {}
    if family.startswith("qwen"):
        changes["layer_types"] = ["linear_attention", "full_attention", "full_attention"]
    head = Mtp(write_tiny(tmp_path, **{"family": family} | MECHANISMS[family] | changes))
    asked = ANSWER | {"allowed_token_ids": (), "max_tokens": 9}
    wanted = answers(tmp_path, asked=asked, speculation="none", dtype="float32")
    assert tokens_of(answers(tmp_path, asked=asked, speculation="auto", kernels=form, **EVERY_DRAFT)) == tokens_of(
        wanted
    )
    assert_are_the_references(guesses, head, every=2)


@pytest.mark.parametrize(
    ("changes", "options", "branches"),
    [
        ({}, {}, True),
        ({"family": "mistral", "sliding_window": 24}, {}, False),
        ({}, {"max_attention_window": 24}, False),
        (
            {"family": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention", "full_attention"]},
            {},
            False,
        ),
    ],
)
def test_on_a_cpu_the_default_drafts_a_tree_wherever_one_can_run(tmp_path, monkeypatch, changes, options, branches):
    Mtp(write_tiny(tmp_path, **MECHANISMS.get(changes.get("family"), {}) | changes))
    monkeypatch.setattr(StepCosts, "prices", lambda costs, num_sequences: FREE)
    drafts = record_drafts(monkeypatch)
    prompts = [[5, 7, 9, 9, 5, 5, 7, 7] * 3, *PROMPTS]
    wanted = answers(tmp_path, prompts, speculation="none", **options)
    assert tokens_of(answers(tmp_path, prompts, speculation="auto", adaptive_drafts=True, **options)) == tokens_of(
        wanted
    )
    assert drafts
    assert any(any(draft.tree_mask()) for draft in drafts) == branches


def test_a_tree_takes_the_guesses_of_prompt_lookup_too(target, tmp_path, monkeypatch):
    Eagle3(target, tmp_path, token_ids=[11, 12])
    drafts = record_drafts(monkeypatch)
    options = {"speculation": "auto", "draft_model": tmp_path, "eagle_choices": [[0], [1]]}
    answers(target, [[6, 5, 8, 9, 6]], ANSWER | {"allowed_token_ids": [5]}, **options)
    assert drafts[0].nodes.keys() >= {(11,), (12,), (8,), (8, 9)}


def test_the_heads_keys_and_values_come_from_every_tier_and_no_hit_is_lost(target, eagle, guesses, tmp_path):
    head, options = eagle
    prompts = [random_ids(97, seed) for seed in range(3)]
    memory = {"kv_cache_tokens": 160, "host_cache_bytes": "1MiB", "storage": tmp_path, "iter_stats_max_iterations": 999}

    def hits(executor):
        results = [executor.generate(prompt, **ANSWER) for prompt in prompts * 2]
        # The second of these parts from the cached prompt where a block ends.
        results += [executor.generate([*prompts[0][:64], 5 + number, 9], **ANSWER) for number in range(2)]
        return tokens_of(results), [result.num_cached_tokens for result in results]

    with open_executor(target, speculation="none", dtype="float32", **memory) as executor:
        wanted = hits(executor)
    with open_executor(target, **options, **memory) as executor:
        assert hits(executor) == wanted
    assert wanted[1] == [0, 0, 0, 96, 96, 96, 64, 64]
    with open_executor(target, **options, **memory) as executor:
        assert executor.generate(prompts[1], **ANSWER).num_cached_tokens == 96
        run_together(executor, [request(prompt[:60], **ANSWER) for prompt in prompts])
        assert preemptions(executor) > 0
    # The hit that parts at a block's end has one position whose next token was the other prompt's.
    assert_are_the_references([one for one in guesses if one[0][64:66] not in ([5, 9], [6, 9])], head, every=5)


def test_a_session_goes_on_with_the_heads_keys_and_values(target, eagle, guesses):
    head, options = eagle
    with open_executor(target, **options) as executor:
        session_id = executor.open_session()
        executor.generate(PROMPTS[1], session_id=session_id, **ANSWER)
        guesses.clear()
        assert executor.generate(PROMPTS[0], session_id=session_id, **ANSWER).num_cached_tokens == 64
    assert_are_the_references(guesses, head, every=2)


def test_a_peer_sends_the_heads_keys_and_values_too(target, plain, eagle, guesses):
    head, options = eagle
    (port,) = free_ports(1)
    with (
        open_executor(target, transfer_port=port, **options) as prefill,
        open_executor(target, peers=[f"127.0.0.1:{port}"], **options) as decode,
    ):
        params = prefill.generate(PROMPTS[1], kv_transfer_params={"do_remote_decode": True}).kv_transfer_params
        result = decode.generate(PROMPTS[1], kv_transfer_params=params, **ANSWER)
    assert (result.token_ids, result.metrics.cached_tokens["peer"]) == (plain[1], len(PROMPTS[1]) - 1)
    assert_are_the_references(guesses, head, every=2)


def test_a_snapshot_of_a_recurrent_state_is_still_found(tmp_path, guesses):
    layers = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
    head = Mtp(write_tiny(tmp_path, **{"family": "qwen3_5_text"} | MECHANISMS["qwen3_5_text"] | layers))
    # Only the noise decides at this temperature, so every draft is accepted, and computed again for the state.
    noisy = {"max_tokens": 40, "ignore_eos": True, "temperature": 1e6, "seed": 1}

    def two_turns(**options):
        with open_executor(tmp_path, **options) as executor:
            first = executor.generate(PROMPTS[1], **noisy)
            guesses.clear()
            second = executor.generate([*PROMPTS[1], *first.token_ids, 5], max_tokens=6, ignore_eos=True)
        return first.drafts.num_accepted, first.token_ids, second.token_ids, second.num_cached_tokens

    _, *wanted = two_turns(speculation="none", dtype="float32")
    num_accepted, *got = two_turns(speculation="mtp", **EVERY_DRAFT)
    assert (got, wanted[-1]) == (wanted, 96)
    assert num_accepted > 20
    assert_are_the_references(guesses, head, every=2)


def test_a_head_that_is_always_right_is_accepted_with_the_same_noise_and_with_adapters(target, eagle, tmp_path):
    """With a temperature this high, only the noise decides, and both sides have the same."""
    _, options = eagle
    asked = ANSWER | {"temperature": 1e6, "seed": 7, "lora_name": "a"}
    lora = {"a": write_adapter(tmp_path, target, 0)}
    results = answers(target, asked=asked, lora=lora, **options)
    assert tokens_of(results) == tokens_of(answers(target, asked=asked, lora=lora, speculation="none", dtype="float32"))
    assert all(result.drafts.num_accepted == result.drafts.num_drafted > 6 for result in results)


def test_a_head_outlasts_the_release_of_memory(target, plain, eagle, guesses):
    head, options = eagle
    with open_executor(target, enable_control=True, **options) as executor:
        executor.release_memory()
        executor.resume_memory()
        assert executor.generate(PROMPTS[0], **ANSWER).token_ids == plain[0]
    assert_are_the_references(guesses, head, every=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["eagle3", "mtp"])
def test_a_head_under_tensor_parallelism(tmp_path, guesses, kind):
    folder = write_tiny(tmp_path / "model", num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2)
    head = Mtp(folder) if kind == "mtp" else Eagle3(folder, tmp_path / "head", token_ids=FEW)
    options = {"speculation": kind, "draft_model": None if kind == "mtp" else tmp_path / "head"} | EVERY_DRAFT
    results = answers(folder, tensor_parallel=2, **options)
    assert tokens_of(results) == tokens_of(answers(folder, speculation="none", dtype="float32"))
    assert_are_the_references(guesses, head, every=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_hidden_size": 64}, "made for another model: it reads a hidden_size of 64, and the model has 72"),
        ({"vocab_size": 5000}, r"made for another model: it has a vocab_size of 5000, and the model has \d+"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, "after 9 layers, and the model has 4"),
        ({"num_hidden_layers": 2}, "has 2 layers; a head may have only one"),
        ({"draft_vocab_size": 7}, "d2t has the shape"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_with_the_sizes(target, tmp_path, changes, message):
    Eagle3(target, tmp_path, **changes)
    with pytest.raises(StartupError, match=message):
        open_executor(target, speculation="auto", draft_model=tmp_path)


def test_a_tensor_that_the_head_would_pass_over_is_refused(target, tmp_path):
    Eagle3(target, tmp_path)
    path = tmp_path / "model.safetensors"
    save_file(load_file(path) | {"fc_norm.weight": torch.ones(72)}, path)
    with pytest.raises(StartupError, match=r"has the tensor fc_norm\.weight"):
        open_executor(target, speculation="eagle3", draft_model=tmp_path)


@pytest.mark.parametrize("fault", ["missing", "not finite"])
def test_a_broken_mtp_head_never_keeps_the_default_from_serving(tmp_path, caplog, fault):
    Mtp(write_tiny(tmp_path))
    wanted = tokens_of(answers(tmp_path, speculation="none"))
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.layers.2.enorm.weight"] *= math.nan
    if fault == "missing":
        del weights["model.layers.2.enorm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with caplog.at_level(logging.WARNING):
        assert tokens_of(answers(tmp_path, speculation="auto")) == wanted
    assert ("without the checkpoint's MTP head" in caplog.text) == (fault == "missing")
    assert "drafting failed" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculation": "mtp"}, "the checkpoint has no MTP head"),
        ({"speculation": "eagle3"}, "needs draft_model"),
        (
            {"speculation": "ngram", "eagle_choices": [[0]]},
            "eagle_choices applies only if speculation is eagle3 or mtp",
        ),
    ],
)
def test_a_wrong_setup_is_refused(target, options, message):
    with pytest.raises(StartupError, match=message):
        open_executor(target, **options)
