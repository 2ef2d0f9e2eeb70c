"""Each recipe starts and takes a step on its card. Attention's kernels are compiled for that, and none runs."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.plugins import MixedPrecision

from lit_rl import GRPO, Sampling
from lit_rl.backends.cuda import Cuda
from tests.kernels.card import CARDS, INTERPRETING, Driver, assert_fits
from tests.support import families
from tests.support.recipes import RECIPES
from tests.support.runs import fit, make_data, make_module, tiny

assert not INTERPRETING, "These tests need a process without TRITON_INTERPRET."
pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

CONFIGS = Path(__file__).parents[2] / "configs"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _without_values(on_backend, monkeypatch):
    """The start-up checks run their shapes, and compare nothing."""
    on_backend("cuda")
    monkeypatch.setattr(Cuda, "turn_off", lambda _, path, reason: pytest.fail(f"{path}: {reason}"))
    for module in ("models.warm_up", "samplers.check"):
        monkeypatch.setattr(f"lit_rl.{module}.keep_sound_paths", lambda _, __, fault, ranks: fault() and None)
    monkeypatch.setattr("lit_rl.samplers.check.logprob_gap", lambda *_: None)


def save_narrowed(recipe):
    """The published heads, windows and kinds of layer, in a model that is narrow otherwise."""
    config = deepcopy(RECIPES[recipe].config)
    text = config.get_text_config()
    kinds = list(dict.fromkeys(getattr(text, "layer_types", None) or ()))
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 512, "num_hidden_layers": len(kinds) or 1}
    text.update(
        sizes | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1} | ({"layer_types": kinds} if kinds else {})
    )
    vars(config).pop("quantization_config", None)
    if text is not config:
        config.vision_config.update(
            families.TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "image_size": 16}
        )
    families.FAMILIES[RECIPES[recipe].family].auto.from_config(config).bfloat16().save_pretrained("model")
    return text


@pytest.mark.parametrize(
    ("recipe", "card"),
    [
        ("gpu_16gb", "T4"),
        pytest.param("gpu_16gb", "4090", marks=slow),  # whose shared memory a 4080 and a 4060 Ti have too
        ("gpu_24gb", "4090"),
        ("gpu_80gb", "H100"),
        ("gpu_8x80gb", "H100"),
        *(pytest.param(recipe, "A100", marks=slow) for recipe in ("gpu_80gb", "gpu_8x80gb")),
    ],
)
def test_a_recipe_keeps_its_fast_paths(monkeypatch, recipe, card):
    driver, config = Driver(CARDS[card]).install(monkeypatch), save_narrowed(recipe)
    monkeypatch.setattr(Cuda, "ridge_tokens", 10**6)  # so that drafts pay
    given = yaml.safe_load((CONFIGS / f"{recipe}.yaml").read_text(encoding="utf-8"))["model"]["init_args"]
    settings = {"lora": given.get("lora"), "kl_coef": 0, "entropy_coef": 0.1, "sampling": Sampling(2), "cache_gb": 0.1}
    module = make_module(GRPO, "model", activation_checkpointing=True, group_size=2, **settings)
    precision = (
        MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        if card == "T4"
        else MixedPrecision("bf16-mixed", "cpu")
    )
    fit(module, make_data(["ab"], batch_size=1), max_steps=1, plugins=precision)
    assert module.networks.policy.tuned
    attention = assert_fits(driver, module.networks.backend)
    assert {kernel.settings["QK_HEAD_DIM"] for kernel in attention} == {str(config.head_dim)}


def test_a_deterministic_trainer_gets_no_kernel_that_races_or_is_chosen_by_timing(monkeypatch):
    def unrepeatable(kernel):
        blocks = {
            (each.kwargs.get("XBLOCK"), each.kwargs.get("R0_BLOCK"), each.num_warps) for each in kernel.tuner.configs
        }
        return "tl.atomic_add" in kernel.source or (kernel.tuner.inductor_meta.get("num_reduction") and len(blocks) > 1)

    driver = Driver(CARDS["H100"]).install(monkeypatch)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")  # which the Trainer sets
    module = make_module(policy=tiny(head_dim=16, num_hidden_layers=1), kl_coef=0, sampling=Sampling(2), group_size=2)
    try:
        fit(module, make_data(["ab"], batch_size=1), max_steps=1, deterministic=True)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(kernel.tuner.inductor_meta["deterministic"] for kernel in driver.kernels)
    assert not [kernel.name for kernel in driver.kernels if unrepeatable(kernel)]
