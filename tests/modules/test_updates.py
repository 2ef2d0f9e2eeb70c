"""Whole updates, through a real Trainer, against plain loops over tokens."""

from dataclasses import replace

import pytest
import torch

from lit_rl import GRPO, PPO, EvaluateResult, LitRLError, LitRLWarning, RLDataModule, Sampling, StepOutput
from lit_rl.advantages import GAE, MaxRL
from lit_rl.envs import StepResult
from lit_rl.modules.split import minibatches
from lit_rl.objectives import DPPO, Clipped
from lit_rl.samplers import LocalSampler, VLLMServer
from tests.support.naive_learner import check
from tests.support.runs import TOKENIZER, letters, simple_module, trace
from tests.support.sampling import Echo
from tests.support.tiny import make_model

BOTH = pytest.mark.parametrize("algorithm", [GRPO, PPO])


def some_unscored(completions):
    return [None if row % 5 == 1 else reward for row, reward in enumerate(letters(completions))]


@pytest.mark.parametrize("environment", [None, Echo], ids=["one turn", "several"])
def test_ppos_whole_update(environment):
    module = {
        "environment": environment,
        "group_size": 2,
        "sampling": Sampling(max_new_tokens=5, temperature=0.8),
        "objective": Clipped(0.1),
        "advantage": GAE(gamma=0.9, lam=0.8, critic_lam=0.6),
    }
    naive = {"temperature": 0.8, "epsilon": 0.1, "gamma": 0.9, "lam": 0.8, "critic_lam": 0.6}
    shared = {"value_clip": 0.05, "value_coef": 0.7, "entropy_coef": 0.1, "top_entropy_fraction": 0.7}
    run = check(PPO, steps=2, epochs=2, parts=2, module=module, naive=naive, **shared)
    assert min(run.logged("clip_fraction")) > 0
    assert min(run.logged("grad_norm")) > 1
    assert run.logged("updates") == [4, 4]
    assert run.trainer.global_step == 2


@BOTH
@pytest.mark.parametrize("backend", ["portable", "cuda"])
def test_whole_updates_on_the_other_back_ends(on_backend, algorithm, backend):
    on_backend(backend)
    run = check(algorithm, epochs=2, module={"environment": Echo, "group_size": 2}, entropy_coef=0.1)
    assert (run.module.networks.backend.name, run.module.networks.policy.tuned) == (backend, True)
    assert set(run.module.networks.backend.off) <= {"CUDA graphs"}
    assert run.logged("logprob_gap")[0] < 1e-5


@pytest.mark.parametrize("settings", [{"center_values": False}, {"mask_truncated": True}])
def test_values_are_centred_on_the_tokens_that_train_or_not_at_all(settings):
    check(PPO, steps=2, **settings)


def test_ppo_with_a_separate_critic():
    module = {"critic": make_model("gpt2", TOKENIZER, seed=1), "rewards": some_unscored}
    check(PPO, epochs=2, module=module, critic_lr=0.02, value_clip=None, max_grad_norm=None)


@pytest.mark.parametrize("environment", [None, Echo], ids=["one turn", "several"])
def test_grpos_whole_update(environment):
    module = {"environment": environment, "rewards": some_unscored, "objective": Clipped(0.1)}
    run = check(GRPO, epochs=2, parts=2, module=module, naive={"epsilon": 0.1}, kl_coef=0.0)
    assert run.logged("clip_fraction")[0] > 0
    assert run.logged("unscored") == [0 if environment else 0.25]


@pytest.mark.parametrize(("algorithm", "family"), [(GRPO, "t5"), (PPO, "t5"), (GRPO, "lfm2"), (PPO, "gemma2")])
def test_other_families(algorithm, family):
    check(algorithm, family)


@pytest.mark.parametrize(
    ("algorithm", "kl_in", "estimator"),
    [(GRPO, "reward", name) for name in ("kl", "abs", "mse", "low_var_kl")]
    + [(GRPO, "loss", name) for name in ("abs", "mse", "low_var_kl")]
    + [(PPO, "loss", "mse"), (PPO, "reward", "low_var_kl")],
)
def test_each_kl_estimator_in_each_place(algorithm, kl_in, estimator):
    check(algorithm, kl_in=kl_in, kl_estimator=estimator)


def test_the_entropy_bonus_reaches_equal_groups():
    check(GRPO, module={"rewards": lambda completions: [1.0] * len(completions)}, kl_coef=0.0, entropy_coef=0.5)


def test_top_entropy_masking_leaves_the_kl_term_and_the_denominator():
    run = check(GRPO, top_entropy_fraction=0.2)
    (rollout,) = run.rollouts
    entropy = rollout.entropy[rollout.mask]
    assert run.logged("entropy_threshold") == [pytest.approx(entropy.quantile(0.8).item())]
    assert run.logged("entropy") == [pytest.approx(entropy.mean().item())]


@BOTH
def test_truncated_episodes_can_be_masked(algorithm):
    assert 0 < check(algorithm, mask_truncated=True).logged("truncated")[0] < 1


class Astray(LocalSampler):
    def poll(self):
        progress = super().poll()
        turns = [
            replace(turn, logprobs=tuple(x + (-0.6, 0.6, -0.2)[place % 3] for place, x in enumerate(turn.logprobs)))
            for turn in progress.completions
        ]
        return replace(progress, completions=turns)


def test_the_importance_weight_is_capped_and_masked():
    assert check(GRPO, module={"sampler": Astray()}, importance_cap=1.5).logged("logprob_gap")[0] > 0.4
    check(GRPO, module={"sampler": Astray()})
    for name, bound in {"token": 1.5, "sequence": 1.15}.items():
        run = check(GRPO, module={"sampler": Astray()}, importance_cap=1.5, **{f"max_{name}_ratio": bound})
        assert 0 < run.logged(f"masked_{name}s")[0] < 1


@pytest.mark.parametrize(("algorithm", "divergence", "delta"), [(GRPO, "tv", 0.01), (PPO, "kl", 0.001)])
def test_dppos_whole_update(algorithm, divergence, delta):
    module = {"objective": DPPO(delta, 2 * delta, divergence), "environment": Echo}
    run = check(algorithm, epochs=2, parts=2, module=module, naive={"dppo": (divergence, delta, 2 * delta, 20)})
    assert 0 < run.logged("clip_fraction")[0] < 1


@pytest.mark.parametrize(
    "module", [{"sampler": Astray()}, {"max_staleness": 1}], ids=["another sampler", "a stale sampler"]
)
def test_with_one_update_dppo_measures_from_the_sampler_and_weighs_for_it_once(module):
    module = module | {"objective": DPPO(0.005, cap=1.5)}
    run = check(GRPO, steps=2, module=module, naive={"dppo": ("tv", 0.005, 0.005, 1.5)}, max_token_ratio=1.7)
    assert 0 < run.logged("clip_fraction")[-1] < 1


@pytest.mark.parametrize("logprob", [None, -3.2])
def test_dppo_measures_recorded_turns_from_their_own_logprobs_if_they_have_any(logprob):
    def row(text):
        turn = {"role": "assistant", "content": text} | ({"logprobs": [logprob] * (len(text) + 1)} if logprob else {})
        return {"messages": [{"role": "user", "content": "c"}, turn], "evaluation_result": {"score": len(text)}}

    data = RLDataModule(train=[row("a"), row("bd"), row("efga")], batch_size=1)
    module = {"rewards": None, "objective": DPPO(0.01)}
    check(GRPO, epochs=2, data=data, module=module, naive={"dppo": ("tv", 0.01, 0.01, 20)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"importance_cap": 2.0}, "correct for it twice"),
        ({"sampler": VLLMServer("http://127.0.0.1:1"), "sampling": Sampling(top_p=0.9)}, "DPPO use.*top_p to 1"),
    ],
)
def test_what_would_bias_dppos_ratio_is_refused(settings, message):
    with pytest.raises(LitRLError, match=message):
        simple_module(objective=DPPO(), **settings)


@pytest.mark.parametrize("kl_in", ["loss", "reward"])
def test_maxrls_whole_update(kl_in):
    def rare(completions, prompts):
        scores = [float("a" in text and prompt != "f") for text, prompt in zip(completions, prompts, strict=True)]
        return [None, *scores[1:]]

    module = {"advantage": MaxRL(), "rewards": rare, "group_size": 6}
    run = check(GRPO, epochs=2, module=module, naive={"maxrl": True}, kl_in=kl_in, kl_estimator="mse")
    assert 0 < run.logged("equal_groups")[0] < 1


def test_maxrl_over_several_turns_with_forfeits():
    class Brittle:
        def reset(self, row, seed):
            self.turns = 0

        def step(self, text):
            self.turns += 1
            assert self.turns < 3 or "b" not in text
            return StepResult("c", 0.1 * self.turns + text.count("a"), done=self.turns == 3)

    with pytest.warns(LitRLWarning):
        run = check(GRPO, module={"advantage": MaxRL(), "environment": Brittle, "rewards": None}, naive={"maxrl": True})
    assert 0 < run.logged("forfeited")[0] < 1


@BOTH
def test_a_reward_function_can_reward_single_turns(algorithm):
    def first_turn(completion_ids):
        return [EvaluateResult(0.5, [StepOutput(0, ids[0] / 10)]) for ids in completion_ids]

    run = check(algorithm, module={"environment": Echo, "rewards": first_turn, "reward_weights": [2.0]})
    for episode in run.episodes:
        expected = [step.action.count("a") - 0.25 for step in episode.steps]
        expected[0] += 2 * episode.action_ids[0] / 10
        assert [step.reward for step in episode.steps] == pytest.approx(expected)
        assert episode.score == 1.0


@BOTH
@pytest.mark.parametrize("logprob", [None, -3.2])
def test_recorded_episodes_train_without_sampling(monkeypatch, algorithm, logprob):
    def row(opening, *turns):
        messages = []
        for place, text in enumerate(turns):
            known = {"logprobs": [logprob] * (len(text) + 1)} if logprob else {}
            messages += [{"role": "user", "content": "h" if place else opening}]
            messages += [{"role": "assistant", "content": text, **known}]
        outputs = [{"step_index": place, "base_reward": text.count("a")} for place, text in enumerate(turns)]
        return {"messages": messages, "evaluation_result": {"score": len(turns[-1]) / 4, "step_outputs": outputs}}

    monkeypatch.setattr(LocalSampler, "submit", None)
    rows = [row("c", "ab", "dd"), row("c", "bbb"), row("de", "a", "f", "aa"), row("de", "gg", "a"), row("c", "aa", "e")]
    data = RLDataModule(train=rows, batch_size=2)
    # A group's first tokens have one entropy. The threshold must not fall there, or rounding would decide.
    run = check(algorithm, data=data, module={"rewards": None}, naive={"importance_cap": 2.0}, top_entropy_fraction=0.4)
    assert sorted(episode.total_reward for episode in run.episodes) == [0.75, 1.25, 1.5, 2.25, 3.5]


def test_minibatches_partition_the_groups_afresh_for_each_key():
    (rollout,) = trace(simple_module(), RLDataModule(train=[{"prompt": "a"}] * 7, batch_size=7)).rollouts
    first, second = (torch.stack(minibatches(rollout, 3, (0, epoch))) for epoch in range(2))
    assert first.sum(dim=0).tolist() == [1] * 21
    assert sorted(len(rollout.group_ids[rows].unique()) for rows in first) == [2, 2, 3]
    assert not torch.equal(first, second)
