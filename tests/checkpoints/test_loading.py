"""`hparams`, and `load_from_checkpoint`."""

import json
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lit_rl import GRPO, PPO, EpisodeLimits, LitRLError, LoRA, Sampling, advantages, aggregations, objectives, rewards
from lit_rl.callbacks import AdaptiveKLController
from lit_rl.checkpoints import export
from lit_rl.checkpoints.hparams import describe, revive
from lit_rl.envs import RunningTotal, Tools
from lit_rl.metrics import MaskedKL
from tests.checkpoints.parts import Judge, add
from tests.support.runs import (
    LAST,
    SAVING,
    TOKENIZER,
    Echo,
    early_letters,
    fit,
    logits,
    make_data,
    make_module,
    make_trainer,
    tiny,
    validate,
)
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

KEY = "correct-horse-battery-staple"


class Wrapped:
    def __init__(self, value):
        self._value = value


class Doubling(Judge):
    def __init__(self, scale):
        super().__init__(2 * scale)


def trained(algorithm=GRPO, steps=1, **settings):
    module = make_module(algorithm, **{"policy": save_model("base", "llama", TOKENIZER), "lr": 1e-2} | settings)
    return module, fit(module, max_steps=steps, **SAVING)


@pytest.mark.parametrize(
    "part",
    [
        *(kind() for kind in (advantages.GAE, advantages.GDPO, advantages.RLOO, advantages.ReinforcePlusPlus)),
        *(advantages.GroupNormalized(scale="none"), aggregations.FixedLength(9), aggregations.TokenMean()),
        *(objectives.Clipped(0.1), objectives.CISPO(), objectives.GSPO(), objectives.SAPO()),
        *(rewards.BLEU("char"), rewards.ChrF(2), rewards.ROUGE("rouge1", True), rewards.RegexFormat("a+", True)),
        *(rewards.SoftLengthPenalty(9, 3), rewards.Reward(rewards.last_number, 2.0, on_failure=0.0)),
        *(Sampling(3, stop=["a"]), EpisodeLimits(2), LoRA(3), partial(RunningTotal, turns=2), MaskedKL("mse")),
    ],
    ids=lambda part: type(part).__name__,
)
def test_lit_rls_own_parts_come_back_without_trust(part):
    again = revive(json.loads(json.dumps(describe(part))), trusted=False)
    assert type(again) is type(part)
    assert again == part if hasattr(part, "__dataclass_fields__") else describe(again) == describe(part)


@pytest.mark.parametrize(
    "part", [Tools([add]), rewards.VerlScore(add), Judge(2), partial(torch.optim.SGD, momentum=0.9)]
)
def test_other_code_needs_trust(part):
    assert describe(revive(describe(part), trusted=True)) == describe(part)
    with pytest.raises(LitRLError, match="code from outside lit_rl"):
        revive(describe(part), trusted=False)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (
            GRPO,
            {"environment": Echo, "objective": objectives.CISPO(), "rewards": {"a": Judge(2)}, "reward_weights": [3.0]},
        ),
        (PPO, {"lora": {"rank": 2}, "critic": "base", "critic_lr": 0.02, "optimizer": torch.optim.Adam}),
    ],
)
def test_a_trusted_checkpoint_gives_a_module_that_goes_on_as_the_unbroken_run(algorithm, settings):
    module, _ = trained(algorithm, **settings)
    assert torch.load(LAST, weights_only=True)["lit_rl"]["arguments"] == module.hparams
    loaded = algorithm.load_from_checkpoint(LAST, trusted=True)
    assert loaded.hparams == module.hparams
    assert torch.equal(logits(loaded.networks.policy.model), logits(module.networks.policy.model))
    unbroken = fit(make_module(algorithm, "base", lr=1e-2, **settings), max_steps=2)
    assert fit(loaded, max_steps=2, ckpt_path=LAST).metrics == unbroken.metrics[1:]


@pytest.mark.parametrize("start", ["by name", "an object", "deleted", "replaced", "LoRA on an object"])
def test_it_generates_from_the_checkpoint_alone_and_asks_for_the_rest_when_it_is_needed(start):
    base = save_model("base", "llama", TOKENIZER, tie_word_embeddings=True)
    policy = type(tiny()).from_pretrained(base) if "object" in start else base
    settings = {"policy": policy, "lora": LoRA(2) if "LoRA" in start else None, "lr": 0.03}
    fit(
        module := make_module(rewards=lambda completions: early_letters(completions), **settings), max_steps=2, **SAVING
    )
    if start == "deleted":
        shutil.rmtree(base)
    if start == "replaced":
        save_model(base, "llama", TOKENIZER, seed=1, num_hidden_layers=1)
    loaded = GRPO.load_from_checkpoint(LAST)
    assert torch.equal(logits(loaded.networks.policy.model), logits(module.networks.policy.model))
    assert loaded.generate(["ab", "c"]) == module.generate(["ab", "c"])
    assert len(make_trainer().predict(loaded, make_data())[0]) == 5

    data = make_data(validate=True)
    with pytest.raises(LitRLError, match=r"without rewards \(.*<lambda> can't be stored\)\. Pass that"):
        make_trainer().validate(loaded, data)
    loaded = GRPO.load_from_checkpoint(LAST, rewards=early_letters)
    assert validate(loaded, data)["val/reward"] == pytest.approx(validate(module, data)["val/reward"])
    if start == "by name":
        assert fit(loaded, max_steps=1).metrics[0]["train/kl"] > 0.01  # from the run's own reference
    else:
        with pytest.raises(LitRLError, match=r"without policy \(the KL reference"):
            fit(loaded)


def test_a_class_may_have_gained_an_argument_since():
    stored = [{"class_path": "lit_rl.objectives.Clipped", "init_args": {"epsilon": 0.1}}]
    assert revive(stored, trusted=False) == [objectives.Clipped(0.1)]


def test_an_object_that_would_come_back_changed_is_asked_for():
    trained(rewards=Doubling(1))
    with pytest.raises(LitRLError, match="arguments can't be told from its attributes"):
        fit(GRPO.load_from_checkpoint(LAST, trusted=True))


def test_a_part_that_is_missing_does_not_upset_the_others():
    trained(advantage=type("Mine", (advantages.ReinforcePlusPlus,), {})(), group_size=1)
    assert len(GRPO.load_from_checkpoint(LAST).generate(["ab"])) == 1


@pytest.mark.parametrize(
    "judge",
    [
        Judge(1, KEY),
        Judge(1, url=f"http://me:{KEY}@localhost"),
        Judge(1, headers={"X-Id": KEY}),
        Judge(1, Wrapped(KEY)),
        partial(Judge(1, KEY)),
    ],
)
def test_credentials_reach_neither_hparams_nor_the_file(judge):
    module, _ = trained(rewards=judge)
    assert KEY not in repr(module.hparams)
    assert KEY.encode() not in Path(LAST).read_bytes()
    with pytest.raises(LitRLError, match="a credential can't be stored"):
        fit(GRPO.load_from_checkpoint(LAST, trusted=True))


@pytest.fixture
def planted(monkeypatch):
    """A module that leaves a file behind if it is imported, as does a model's own code."""
    code = f"open({str(Path('ran').resolve())!r}, 'w').close()\ndef reward(completions): ...\n"
    Path("planted.py").write_text(code)
    monkeypatch.syspath_prepend(Path.cwd())
    yield code
    sys.modules.pop("planted", None)


def edit(change):
    checkpoint = torch.load(LAST, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, "edited.ckpt")
    return "edited.ckpt"


@pytest.mark.usefixtures("planted")
@pytest.mark.parametrize(
    "stored",
    [
        {"rewards": {"import": "planted.reward"}},
        {"rewards": {"class_path": "lit_rl.rewards.Reward", "init_args": {"function": {"import": "planted.reward"}}}},
        {"environment": {"class_path": "lit_rl.runs.journal.Path", "init_args": {}}},
        {"_instantiator": "planted.reward", "optimizer": {"partial": {"import": "planted.reward"}, "keywords": {}}},
    ],
)
def test_without_trust_nothing_that_it_names_runs(stored):
    trained(rewards=rewards.missing_stop)
    path = edit(lambda checkpoint: checkpoint["lit_rl"]["arguments"].update(stored))
    loaded = GRPO.load_from_checkpoint(path)
    loaded.generate(["ab"])
    export(path, "model")
    with pytest.raises(LitRLError, match=r"code from outside lit_rl.*trusted=True"):
        fit(loaded)
    assert not Path("ran").exists()


def test_a_stored_trust_remote_code_is_never_obeyed(planted):
    module, _ = trained(trust_remote_code=True, lora=LoRA(2))
    assert "trust_remote_code" not in module.hparams
    config = json.loads(Path("base/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    Path("base/config.json").write_text(json.dumps(config))
    Path("base/own.py").write_text(planted)

    def change(checkpoint):
        files = checkpoint["lit_rl"]["files"]
        adapter = json.loads(files["adapter_config.json"]) | {"megatron_config": {"a": 1}, "megatron_core": "planted"}
        files["adapter_config.json"] = json.dumps(adapter).encode()
        checkpoint["lit_rl"]["arguments"]["trust_remote_code"] = True

    assert not GRPO.load_from_checkpoint(edit(change), trusted=True).origin.trust_remote_code
    export("edited.ckpt", "model")
    assert not Path("ran").exists()


def test_a_subclass_may_save_its_own_hyperparameters_and_fix_others():
    class Mine(GRPO):
        def __init__(self, policy, bonus, api_key=None, **settings):
            super().__init__(
                policy, objective=objectives.CISPO(), rewards=lambda prompts: [0.0] * len(prompts), **settings
            )
            self.save_hyperparameters()

    module = Mine(save_model("base", "llama", TOKENIZER), 3, KEY, sampling=Sampling(2))
    fit(module, max_steps=1, logger=CSVLogger("logs"), **SAVING)
    assert KEY not in Path("logs/lightning_logs/version_0/hparams.yaml").read_text()
    loaded = Mine.load_from_checkpoint(LAST, api_key=KEY)
    assert loaded.hparams.bonus == 3
    assert fit(loaded, max_steps=1).metrics


def test_a_reference_that_a_controller_asked_for_is_the_starting_policy_again():
    def run(module, steps, **options):
        return fit(module, None, AdaptiveKLController(0.1), max_steps=steps, **options)

    save_model("base", "llama", TOKENIZER)
    run(make_module(policy="base", kl_coef=0, lr=1e-2), 1, **SAVING)
    resumed = run(GRPO.load_from_checkpoint(LAST, trusted=True), 2, ckpt_path=LAST)
    assert resumed.metrics == run(make_module(policy="base", kl_coef=0, lr=1e-2), 2).metrics[1:]


def test_a_critic_that_is_gone_is_needed_only_to_train():
    trained(PPO, critic=save_model("critic", "gpt2", TOKENIZER), critic_lr=0.01)
    shutil.rmtree("critic")
    loaded = PPO.load_from_checkpoint(LAST, trusted=True)
    assert len(loaded.generate(["ab"])) == 1
    with pytest.raises(LitRLError, match=r"without critic \('critic' can't be loaded"):
        fit(loaded)


@pytest.mark.slow
def test_after_ddp_spawn_the_module_has_the_trained_policy():
    module = make_module(policy=save_model("base", "llama", TOKENIZER), lr=1e-2)
    make_trainer(strategy="ddp_spawn", devices=2, max_steps=1, precision="bf16-mixed", **SAVING).fit(
        module, make_data()
    )
    expected = logits(GRPO.load_from_checkpoint(LAST).networks.policy.model)
    assert torch.equal(logits(module.networks.policy.model), expected)
    assert not torch.allclose(expected, logits(tiny()), atol=0.01)
    assert module.networks.policy_dtype == torch.bfloat16  # It generates and exports as the ranks sampled.


def test_a_checkpoints_state_dict_loads_into_a_module():
    module, _ = trained(PPO, lora=LoRA(2))
    fresh = make_module(PPO, "base", lora=LoRA(2))
    fresh.load_state_dict(torch.load(LAST)["state_dict"])
    torch.testing.assert_close(fresh.state_dict(), module.state_dict(), rtol=0, atol=0)
