"""Every key of PEFT's adapter config is applied as PEFT applies it, has no effect, or is refused by name."""

import dataclasses
import shutil

import pytest
from peft import LoraConfig

from headrace import RequestError
from headrace.adapters import peft_config
from support.adapters import adapted_logits, write_adapter
from support.checkpoints import assert_close, edit_json, logits_of, random_ids
from support.library import open_executor

PROMPT = random_ids(20, seed=0)
REFUSED = [
    *({"init_lora_weights": name} for name in ("astra", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga", "new")),
    *({name: True} for name in ("use_qalora", "lora_bias", "use_a_later_method")),
    *({name: {}} for name in ("kasa_config", "monteclora_config", "arrow_config", "use_bdlora")),
    {"alora_invocation_tokens": [1]},
    {"target_parameters": ["mlp.experts.down_proj"]},
    {"layer_replication": [[0, 2], [1, 2]]},
    {"bias": "all"},
    {"peft_type": "LOHA"},
]
FOLLOWED = [
    *({"init_lora_weights": name} for name in (False, "gaussian", "eva", "orthogonal", "mica", "nora")),
    {"target_modules": ["q_proj", "mlp.down_proj"]},
    {"target_modules": r".*\.1\.self_attn\.[qv]_proj"},
    {"exclude_modules": ["o_proj"]},
    {"exclude_modules": r".*\.0\.mlp\..*"},
    {"target_modules": ["v_proj"], "layers_to_transform": 1},
    {"target_modules": ["v_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
    {"lora_alpha": 3, "alpha_pattern": {"up_proj": 50}, "use_rslora": True},
    {"lora_dropout": 0.5, "ensure_weight_tying": True, "qalora_group_size": 4, "task_type": "CAUSAL_LM"},
    {"use_a_later_method": False, "later_config": None, "enable_lora": None, "merge_weights": False},
]


@pytest.fixture(scope="module")
def allowed(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    write_adapter(folder / "plain", tiny)
    return folder


@pytest.fixture(scope="module")
def executor(tiny, allowed):
    with open_executor(tiny, lora_folders=[str(allowed)]) as executor:
        yield executor


@pytest.fixture
def adapter(allowed, tmp_path):
    return shutil.copytree(allowed / "plain", allowed / tmp_path.name)


def test_every_key_of_the_installed_peft_has_been_judged():
    judged = {*peft_config.APPLIED_KEYS, *peft_config.INERT_KEYS, *(name for change in REFUSED for name in change)}
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= judged


@pytest.mark.parametrize("change", REFUSED, ids=str)
def test_what_is_neither_lora_nor_dora_is_refused_by_name(executor, adapter, change):
    edit_json(adapter / "adapter_config.json", **change)
    with pytest.raises(RequestError, match=f"it has {next(iter(change))} .*only LoRA and DoRA"):
        executor.generate(PROMPT, lora_name=str(adapter), max_tokens=1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("change", FOLLOWED, ids=str)
def test_the_other_keys_give_pefts_logits(tiny, executor, adapter, change):
    edit_json(adapter / "adapter_config.json", **change)
    result = executor.generate(PROMPT, lora_name=str(adapter), max_tokens=2, return_generation_logits=True)
    assert_close(logits_of(result), adapted_logits(tiny, adapter, PROMPT, result.token_ids))


def test_a_path_must_lead_to_an_adapter_inside_lora_folders(executor, allowed, tmp_path):
    outside = shutil.copytree(allowed / "plain", tmp_path / "outside")
    (allowed / "link").symlink_to(outside)
    for path in (outside, allowed / "link", allowed / "plain/../..", allowed / "absent", allowed, "/\0"):
        with pytest.raises(RequestError, match="holds no adapter of the engine's lora or lora_folders"):
            executor.generate(PROMPT, lora_name=str(path), max_tokens=1)
