"""The rate, the lengths and the importance correction of a user who sets none, in new runs and resumed ones."""

import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lit_rl import GRPO, PPO, LitRLError, LoRA, RLDataModule, Sampling, StopReason
from lit_rl.advantages import GAE
from lit_rl.cli.training import parse
from lit_rl.samplers import VLLM, LocalSampler, VLLMServer
from tests.released import runs as released
from tests.support.cli import write_config
from tests.support.runs import TOKENIZER, letters, make_trainer, simple_module, trace
from tests.support.tiny import make_model, make_tokenizer, save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

SAMPLING = {"max_new_tokens": 2000, "temperature": 0.9, "top_p": 0.8, "top_k": 7, "stop": "</answer>"}


def from_config(*flags, **settings):
    write_config({"policy": "absent", "rewards": "lit_rl.rewards.exact_match", **settings})
    return parse("fit", "", ["-c", "run.yaml", *flags])


@pytest.mark.parametrize(
    "given", [{"temperature": 0.6}, {"max_new_tokens": 1024, "temperature": 1.0, "top_p": 1.0, "stop": None}]
)
def test_validation_takes_the_fields_that_it_does_not_set_from_sampling(given):
    expected = Sampling(**SAMPLING | given)
    for each in (given, Sampling(**given), pickle.loads(pickle.dumps(Sampling(**given)))):
        assert GRPO("absent", sampling=Sampling(**SAMPLING), val_sampling=each).settings.val_sampling == expected
    module = GRPO("absent", sampling=SAMPLING)
    assert module.settings.val_sampling == Sampling(**SAMPLING | {"temperature": 0.0})

    saved = from_config(sampling=SAMPLING, val_sampling=given).saved_config()
    Path("saved.yaml").write_text(saved)
    assert parse("fit", "", ["-c", "saved.yaml"]).model.settings.val_sampling == expected


def test_a_flag_sets_one_field_of_validation_in_our_command_and_in_lightnings():
    expected, flag = Sampling(**SAMPLING | {"temperature": 0.6}), "--model.val_sampling.temperature=0.6"
    assert from_config(flag, sampling=SAMPLING).model.settings.val_sampling == expected
    flags = [f"--model.sampling.{name}={value}" for name, value in SAMPLING.items()]
    cli = LightningCLI(GRPO, args=["--model.policy=absent", *flags, flag], run=False, seed_everything_default=False)
    assert cli.model.settings.val_sampling == expected


def test_a_released_config_lists_every_field_and_keeps_them():
    listed = {"max_new_tokens": 256, "temperature": 0.6, "top_p": 1.0, "top_k": 0, "stop": None}
    assert from_config(sampling=SAMPLING, val_sampling=listed).model.settings.val_sampling == Sampling(**listed)


def test_a_saved_config_leaves_the_length_and_the_rate_to_the_model():
    policy = save_model("short", "gpt2", n_positions=64)
    Path("saved.yaml").write_text(from_config("--model.sampling.top_k=3", policy=policy).saved_config())
    module = parse("fit", "", ["-c", "saved.yaml"]).model
    assert (module.origins.prompt_limit()[0], module.sampling, module.lr) == (32, Sampling(63, top_k=3), 1e-6)


@pytest.mark.parametrize(
    ("positions", "turn", "prompt"), [(40_960, 1024, 40_704), (2048, 1024, 1792), (1024, 1023, 768), (100, 99, 50)]
)
def test_a_turn_has_1024_tokens_or_what_the_positions_allow(positions, turn, prompt):
    module = GRPO(make_model(max_position_embeddings=positions), tokenizer=make_tokenizer())
    assert module.origins.prompt_limit()[0] == prompt
    assert module.sampling.max_new_tokens == module.settings.val_sampling.max_new_tokens == turn


def test_a_length_that_was_set_is_never_shortened():
    policy = make_model(max_position_embeddings=2048)
    assert GRPO(policy, sampling=Sampling(1024)).origins.prompt_limit()[0] == 1024
    assert GRPO(policy, val_sampling=Sampling(2000)).origins.prompt_limit()[0] == 48
    with pytest.raises(LitRLError, match="max_new_tokens is 1024, but the model has only 512"):
        _ = GRPO(make_model(), sampling=Sampling(1024)).origins.prompt_limit()[0]


@pytest.mark.parametrize("plain", [False, True])
def test_a_turn_takes_all_the_positions_that_its_prompt_leaves(plain):
    tokenizer = make_tokenizer()
    policy = make_model("gpt2", tokenizer, n_positions=24)  # whose table of positions ends there
    module = GRPO(policy, tokenizer=tokenizer, rewards=letters, group_size=3, plain=plain, compile=False)
    run = trace(module, RLDataModule(["a", "twelve chars"], batch_size=2))
    cut = [episode for episode in run.episodes if episode.stop_reason != StopReason.STOP_TOKEN]
    assert {(len(episode.prompt_ids), len(episode.action_ids)) for episode in cut} == {(1, 23), (12, 12)}


def test_adapters_get_ten_times_the_rate_of_whole_weights():
    base = save_model("base", "llama", TOKENIZER)
    adapted = GRPO(base, lora=LoRA(2))
    adapted.save_pretrained("adapter", adapter=True)
    continued = GRPO("adapter")
    continued.configure_model()
    assert (GRPO(base).lr, adapted.lr, continued.lr, GRPO(base, lora=LoRA(2), lr=0.0).lr) == (1e-6, 1e-5, 1e-5, 0.0)
    (with_critic := PPO(base, critic=base)).configure_model()
    assert with_critic._parameter_groups()[2][1] == 1e-6

    module = simple_module(lr=None, compile=False)
    assert trace(module).logged("lr") == [1e-6]


def resumed(checkpoint, change=lambda module: None, **settings):
    module = GRPO(str(released.HERE / "model"), rewards=released.letters, lora=LoRA(2), group_size=2, **settings)
    change(module)
    data = RLDataModule(released.ROWS, batch_size=1)
    return trace(module, data, max_steps=torch.load(checkpoint)["global_step"] + 1, ckpt_path=checkpoint)


def test_a_run_of_the_first_release_keeps_its_defaults_through_later_checkpoints():
    module = PPO(str(released.HERE / "model"), rewards=released.letters, compile=False)
    module.configure_model()  # as after an earlier `validate`
    run = trace(module, RLDataModule(released.ROWS, batch_size=1), max_steps=3, ckpt_path=released.HERE / "ppo.ckpt")
    assert (run.logged("lr"), module.settings.began_with.lr) == ([1e-5], 1e-5)
    run.trainer.save_checkpoint("later.ckpt")
    for each in (module, PPO.load_from_checkpoint("later.ckpt")):
        assert (each.lr, each.sampling.max_new_tokens, each.settings.val_sampling.max_new_tokens) == (1e-5, 256, 256)


def test_a_resumed_run_keeps_what_it_had_unless_it_is_given_another():
    checkpoint = torch.load(released.HERE / "lora.ckpt")
    stored = {"lr": 3e-4, "sampling": {"class_path": "lit_rl.Sampling", "init_args": {"max_new_tokens": 7}}}
    torch.save(checkpoint | {"hyper_parameters": stored}, "second release.ckpt")
    for settings, change, expected in [
        ({}, lambda module: None, (3e-4, 7)),
        ({"lr": 1e-5, "sampling": Sampling(top_k=3)}, lambda module: None, (1e-5, 7)),
        ({"sampling": Sampling(9)}, lambda module: setattr(module, "lr", 0.1), (0.1, 9)),
    ]:
        run = resumed("second release.ckpt", change, compile=False, **settings)
        assert (*run.logged("lr"), run.module.sampling.max_new_tokens) == expected


def of_the_critic(checkpoint=None, **settings):
    """Take a step, and give the λ of the advantages and of the targets, the head's rate, and whether it centres."""
    module = PPO(str(released.HERE / "model"), rewards=released.letters, sampling=Sampling(4), **settings)
    steps = 1 + (torch.load(checkpoint)["global_step"] if checkpoint else 0)
    trainer = trace(module, RLDataModule(released.ROWS, batch_size=1), max_steps=steps, ckpt_path=checkpoint).trainer
    trainer.save_checkpoint("later.ckpt")
    lam, critic_lam = module.settings.advantage.lam, module.settings.advantage.critic_lam
    head_lr = trainer.optimizers[0].param_groups[1]["lr"]
    return lam, lam if critic_lam is None else critic_lam, head_lr, module.center_values


def test_a_resumed_run_keeps_its_lambdas_and_its_heads_settings_unless_it_is_given_others():
    assert of_the_critic() == (1, 1, 0.3 / 16, True)
    own = {"advantage": GAE(lam="adaptive", critic_lam=0.9), "value_head_lr": 0.1, "center_values": False}
    assert of_the_critic("later.ckpt", **own) == of_the_critic("later.ckpt") == ("adaptive", 0.9, 0.1, False)
    assert PPO.load_from_checkpoint("later.ckpt").settings.advantage == GAE(lam="adaptive", critic_lam=0.9)


def test_a_released_run_keeps_one_lambda_for_both_whether_or_not_it_stored_that():
    first = released.HERE / "ppo.ckpt"
    assert of_the_critic(first) == of_the_critic("later.ckpt", advantage=GAE(0.9)) == (0.95, 0.95, 1e-3, False)
    assert of_the_critic(first, advantage=GAE(lam=0.8)) == (0.8, 0.8, 1e-3, False)
    advantage = {"class_path": "lit_rl.advantages.GAE", "init_args": {"gamma": 1.0, "lam": 0.7, "whiten": True}}
    stored = {"hyper_parameters": {"advantage": advantage, "value_head_lr": 0.02}}
    torch.save(torch.load(first) | stored, "second release.ckpt")
    assert of_the_critic("second release.ckpt") == (0.7, 0.7, 0.02, False)


def coarse():
    sampler = LocalSampler()
    sampler.cache_dtype = "float8"
    return sampler


@pytest.mark.parametrize(
    ("settings", "dtype", "cap"),
    [
        ({"sampler": VLLM()}, torch.bfloat16, 2),
        ({"sampler": VLLMServer()}, torch.float16, 2),
        ({"sampler": VLLM()}, torch.float32, None),
        ({"sampler": VLLM(), "sampling": Sampling(top_p=0.9)}, torch.bfloat16, None),
        ({"sampler": VLLM(), "sampling": Sampling(top_k=9)}, torch.bfloat16, None),
        ({"sampler": VLLM(), "importance_cap": 0}, torch.bfloat16, None),
        ({"sampler": VLLM(), "importance_cap": 5}, torch.bfloat16, 5),
        ({"sampler": VLLMServer(), "max_staleness": 1}, torch.float32, 2),
        ({}, torch.bfloat16, None),
        ({"sampler": coarse(), "sampling": Sampling(top_p=0.9)}, torch.float32, 2),
    ],
)
def test_the_importance_correction_is_on_wherever_the_sampler_differs_from_the_trainer(settings, dtype, cap):
    module = simple_module(**settings)
    module.configure_model()
    module.trainer = make_trainer(precision={torch.bfloat16: "bf16-mixed", torch.float16: "16-true"}.get(dtype, 32))
    assert module._terms()[0].cap == cap


def test_a_run_weighs_its_tokens_only_when_the_correction_is_on():
    on, off = (trace(simple_module(sampler=sampler, compile=False)) for sampler in (coarse(), LocalSampler()))
    assert on.logged("capped_tokens") == [0]
    assert "train/capped_tokens" not in off.metrics[0]
