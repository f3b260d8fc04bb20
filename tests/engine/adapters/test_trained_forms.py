"""Adapters as people train them: DoRA, saved or adapted embeddings and heads, and added tokens."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer
from transformers.pytorch_utils import Conv1D

from headrace import RequestError, StartupError
from support.adapters import adapted_logits, write_adapter
from support.checkpoints import assert_close, logits_of, random_ids, reference_of, write_chatting, write_tiny
from support.families import MECHANISMS
from support.library import open_executor, request, run_together

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = [5, 7, *random_ids(38, seed=0, vocabulary=200)]
SCORED = {"max_tokens": 3, "ignore_eos": True, "return_generation_logits": True}
TABLES = ["embed_tokens", "lm_head"]
FORMS = {
    "dora": {"use_dora": True},
    "plain": {},
    "dora on tables": {"use_dora": True, "target_modules": ["v_proj", *TABLES]},
    "lora on tables": {"target_modules": TABLES},
    "saved tables": {"modules_to_save": TABLES, "target_modules": ["v_proj"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"], "target_modules": ["v_proj"]},
    "trained rows": {"trainable_token_indices": [5, 7]},
    "trained rows by module": {"trainable_token_indices": {"embed_tokens": [7, 5]}},
    "shrunk": {"vocab_size": 200, "target_modules": ["v_proj"]},
    "grown": {"vocab_size": 220, "modules_to_save": TABLES, "target_modules": ["v_proj"]},
    "grown with trained rows": {"vocab_size": 215, "trainable_token_indices": [5, 212]},
}


def assert_gives_pefts_logits(model, folder, result, vocab_size=None, prompt=PROMPT):
    wanted = adapted_logits(model, folder, prompt, result.token_ids, vocab_size)
    own, others = logits_of(result).tensor_split([wanted.shape[1]], dim=1)
    assert_close(own, wanted)
    assert (others == -torch.inf).all()


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"attention_bias": True, "mlp_bias": True}, {}),
        ({"tie_word_embeddings": True}, {"kernels": "reference"}),
        pytest.param({"family": "gemma2", "head_dim": 16, "final_logit_softcapping": 3.0}, {}, marks=pytest.mark.sweep),
        pytest.param({"mlp_bias": True}, {"tensor_parallel": 2, "pipeline_parallel": 2}, marks=pytest.mark.sweep),
        pytest.param({"mlp_bias": True}, {"kernels": "cuda"}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_every_form_gives_pefts_logits_in_one_batch(tmp_path, settings, options):
    model = write_tiny(tmp_path / "model", **settings)
    lora = {name: write_adapter(tmp_path / name, model, **form) for name, form in FORMS.items()}
    names = [None, *lora]
    with open_executor(model, lora=lora, max_loras=5, max_batch_size=8, max_num_tokens=64, **options) as executor:
        alone = [executor.generate(PROMPT, lora_name=name, cache_salt="alone", **SCORED) for name in (None, "plain")]
        results = run_together(executor, [request(PROMPT, lora_name=name, **SCORED) for name in names])
    by_name = dict(zip(names, results, strict=True))
    for name, folder in lora.items():
        assert_gives_pefts_logits(model, folder, by_name[name], FORMS[name].get("vocab_size"))
    assert (logits_of(by_name[None])[:, 211:] == -torch.inf).all()
    if "kernels" not in options:
        assert torch.equal(logits_of(alone[0]), logits_of(by_name[None]))
        assert torch.equal(logits_of(alone[1]), logits_of(by_name["plain"]))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v3", {}),
        ("gpt2", {}),
        *(
            pytest.param(family, {}, marks=pytest.mark.sweep)
            for family in ("glm_moe_dsa", "gemma4_text", "qwen4_moe_text")
        ),
        pytest.param("deepseek_v2", {"tensor_parallel": 2}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_dora_on_every_matrix_of_a_family(tmp_path, family, options):
    model = write_tiny(tmp_path / "model", **MECHANISMS.get(family, {"family": family}))
    # PEFT would take some names of an MLP's projections for those of experts, so the modules are listed whole.
    modules = reference_of(model).named_modules()
    linear = [name for name, module in modules if isinstance(module, torch.nn.Linear | Conv1D)]
    targets = "|".join(name for name in linear if not re.search(r"lm_head|router|mlp\.(shared_experts?\.)?[gud]", name))
    adapter = write_adapter(tmp_path / "adapter", model, use_dora=True, target_modules=targets)
    with open_executor(model, lora={"a": adapter}, **options) as executor:
        assert_gives_pefts_logits(model, adapter, executor.generate(PROMPT, lora_name="a", **SCORED))


def test_dora_follows_an_update_of_the_weights(tiny, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", tiny, use_dora=True, trainable_token_indices=[5])
    updated = write_tiny(tmp_path / "updated", seed=1)
    with open_executor(tiny, lora={"a": adapter}) as executor:
        executor.generate(PROMPT, lora_name="a", **SCORED)
        executor.update_weights_from_disk(path=updated)
        assert_gives_pefts_logits(updated, adapter, executor.generate(PROMPT, lora_name="a", **SCORED))


@pytest.fixture(scope="module")
def with_added_tokens(tmp_path_factory):
    model = write_chatting(tmp_path_factory.mktemp("model"))
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<sql>"])
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "{{ messages[0].content }}<done>"
    folder = tmp_path_factory.mktemp("adapters") / "sql"
    write_adapter(folder, model, vocab_size=len(tokenizer), modules_to_save=TABLES, target_modules=["v_proj"])
    tokenizer.save_pretrained(folder)
    return model, folder


def test_requests_for_an_adapter_get_its_tokens_and_others_do_not(with_added_tokens):
    model, folder = with_added_tokens
    chat = [{"role": "user", "content": "a"}]
    with open_executor(model, lora={"sql": folder}) as executor:
        result = executor.generate("a<sql>", lora_name="sql", **SCORED)
        assert_gives_pefts_logits(model, folder, result, 260, prompt=[64, 258])
        assert executor.generate("a<sql>", max_tokens=1).num_input_tokens == 6
        assert executor.generate(chat, lora_name="sql", max_tokens=1).num_input_tokens == 2
        assert executor.generate("a", lora_name="sql", max_tokens=2, allowed_token_ids=[258]).text == "<sql><sql>"
        stopped = executor.generate("a", lora_name="sql", max_tokens=9, allowed_token_ids=[258], stop=["l><s"])
        assert stopped.text == "<sq"
        assert executor.generate("a", lora_name="sql", max_tokens=9, allowed_token_ids=[259]).num_output_tokens == 1
        assert executor.generate("a", lora_name="sql", structured_outputs={"choice": ["yes"]}).text == "yes"
        with pytest.raises(RequestError, match="258"):
            executor.generate([258], max_tokens=1)


def test_added_tokens_cannot_arrive_after_the_start(with_added_tokens):
    model, folder = with_added_tokens
    with open_executor(model, lora_folders=[str(folder.parent)]) as executor:
        with pytest.raises(RequestError, match="must be named in the option lora when the engine starts"):
            executor.generate("a", lora_name=str(folder))
        assert executor.generate("a", max_tokens=1).num_output_tokens == 1


def test_what_the_slots_cannot_hold_is_refused(tiny, tmp_path):
    saved = write_adapter(tmp_path / "saved", tiny, **FORMS["saved tables"])
    with pytest.raises(StartupError, match=r"211 rows; the limit is 100 \(max_lora_vocab_size\)"):
        open_executor(tiny, lora={"a": saved}, max_lora_vocab_size=100)
    with pytest.raises(StartupError, match=r"it changes model\.norm"):
        open_executor(tiny, lora={"a": write_adapter(tmp_path / "norm", tiny, modules_to_save=["model.norm"])})
    path = shutil.copytree(saved, tmp_path / "uneven") / "adapter_model.safetensors"
    tensors = load_file(path)
    save_file({name: tensor[:200].clone() if "lm_head" in name else tensor for name, tensor in tensors.items()}, path)
    with pytest.raises(StartupError, match=r"different sizes: \[200, 211\]"):
        open_executor(tiny, lora={"a": path.parent})
