from dataclasses import replace
from itertools import product
from math import nan
from statistics import mean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_rl.advantages import GAE, GDPO, RLOO, GroupNormalized, MaxRL, ReinforcePlusPlus, equal_groups
from lit_rl.aggregations import FixedLength
from lit_rl.errors import LitRLError
from lit_rl.objectives import Clipped
from lit_rl.types import Episode, Rollout, Sample, Step


def play(*turn_rewards, group=0, score=0.0, tokens=1, rewards=None):
    steps = tuple(Step(i, reward=reward, action_ids=(1,) * tokens) for i, reward in enumerate(turn_rewards))
    return Episode(Sample(group, ""), group, "", (1,), steps, score=score, rewards=rewards or {})


def rollout_of(*episodes, **kwargs):
    return Rollout.from_episodes(episodes, **kwargs)


def assert_equals(tensor, expected, tolerance=1e-4):
    torch.testing.assert_close(tensor, torch.tensor(expected, dtype=tensor.dtype), atol=tolerance, rtol=0)


quarters = st.integers(-8, 8).map(lambda n: n / 4)
episodes = st.builds(
    lambda turn_rewards, **kwargs: play(*turn_rewards, **kwargs),
    st.lists(quarters, max_size=3),
    group=st.sampled_from([-1, 7]),
    score=st.sampled_from([0.0, 1.0, -0.5, None]),
    tokens=st.integers(1, 2),
    rewards=st.fixed_dictionaries({"a": quarters, "b": st.none() | quarters}),
)
rollouts = st.lists(episodes, min_size=1, max_size=8).map(Rollout.from_episodes)


def naive_group_advantages(rollout, scale, credit):
    scored = [e for e in rollout.episodes if e.score is not None and e.steps]

    def return_from(episode, turn):
        turn = turn if credit == "turn" else 0
        return sum(step.reward for step in episode.steps[turn:]) + episode.score if turn < len(episode.steps) else 0

    def spread(peers):
        return max(stdev(return_from(e, turn) for e in peers) for turn in range(3)) + 1e-6

    advantages = []
    for episode in scored:
        group = [e for e in scored if e.group == episode.group]
        for turn, step in enumerate(episode.steps):
            advantage = return_from(episode, turn) - mean(return_from(e, turn) for e in group)
            if advantage and scale != "none":
                advantage /= spread(group if scale == "group" else scored)
            advantages += [advantage] * len(step.action_ids)
    return advantages


@pytest.mark.parametrize("credit", ["turn", "episode"])
@given(rollout=rollouts)
def test_group_normalized_matches_a_loop(credit, rollout):
    for scale in "group", "batch", "none":
        advantages = GroupNormalized(scale, credit)(rollout)
        assert_equals(advantages[rollout.mask], naive_group_advantages(rollout, scale, credit))

    taught = rollout.group_ids[advantages.any(dim=1)]
    assert torch.equal(equal_groups(rollout, credit), ~torch.isin(rollout.group_ids, taught))


def test_one_turn_gives_the_group_normalised_advantage_on_every_token():
    rollout = rollout_of(play(None, score=1, tokens=2), play(None, score=2))
    assert_equals(GroupNormalized()(rollout), [[-0.7071, -0.7071], [0.7071, 0]])


def test_an_ended_episode_counts_as_0_in_the_baseline():
    assert_equals(GroupNormalized("none")(rollout_of(play(1, 2), play(1))), [[1, 1], [-1, 0]])


def test_equal_totals_are_an_equal_group_only_under_credit_by_episode():
    rollout = rollout_of(play(1, 0), play(0, 1))
    assert equal_groups(rollout, "episode").all()
    assert not equal_groups(rollout, "turn").any()


@pytest.mark.parametrize("estimator", [GroupNormalized(), RLOO(), ReinforcePlusPlus(), GDPO(), MaxRL()], ids=repr)
def test_equal_scores_give_exactly_zero(estimator):
    rollout = rollout_of(*(play(None, score=0.7, tokens=n, rewards={"a": 0.7}) for n in range(1, 8)))
    assert not estimator(rollout).any()


def test_a_penalty_on_each_token_joins_its_turn():
    rollout = rollout_of(play(0, 0, tokens=2), play(0, 0, tokens=2))
    penalised = replace(rollout, rewards=torch.tensor([[-2.0, -4, -8, -16], [0, 0, 0, 0]]))
    assert_equals(GroupNormalized("none")(penalised)[0], [-15, -15, -12, -12])
    assert_equals(RLOO("episode")(penalised)[0], [-30] * 4)


def test_totals_that_differ_by_rounding_are_equal():
    rollout = rollout_of(play(10.1, 20.2), play(30.3))
    assert rollout.scores[0] != rollout.scores[1]
    assert not GroupNormalized(credit="episode")(rollout).any()


def test_rloo_reference_values():
    rollout = rollout_of(*(play(score + 1, group=score // 3) for score in range(6)), play(9, score=None))
    assert_equals(RLOO()(rollout)[:, 0], [-1.5, 0, 1.5, -1.5, 0, 1.5, 0], 1e-6)


@given(rollout=rollouts, below=st.sampled_from([0, 0.5]))
def test_maxrl_matches_a_loop(rollout, below):
    scored = [e for e in rollout.episodes if e.score is not None and e.steps]
    lowest = min((e.total_reward for e in scored), default=0) - below
    expected = []
    for episode in scored:
        usual = mean(e.total_reward - lowest for e in scored if e.group == episode.group)
        expected += [(episode.total_reward - lowest - usual) / usual if usual else 0] * episode.action_length
    assert_equals(MaxRL(lowest)(rollout)[rollout.mask], expected)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_maxrl_gives_a_lone_success_the_most_at_any_scale_and_a_hopeless_group_nothing(scale):
    rollout = rollout_of(*(play(scale * (n == 0), group=n // 4) for n in range(8)), play(-9, score=None))
    assert_equals(MaxRL()(rollout)[:, 0], [3, -1, -1, -1, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("earned", [(0.1, 0.2), (0.7, 0.1), (10.1, 20.2)])
def test_maxrl_takes_a_forfeit_that_pays_back_its_turns_as_zero(earned):
    rollout = rollout_of(play(*earned, None, score=-sum(earned)), play(0))
    assert rollout.scores[0] != 0
    assert not MaxRL()(rollout).any()


def test_maxrl_refuses_a_total_below_the_lowest_and_names_its_rewards():
    rollout = rollout_of(play(9, score=None), play(-1, 2), play(None, score=-0.1, rewards={"stop": -0.1}))
    with pytest.raises(LitRLError, match=r"at least 0, but .* has -0.1, from \{'stop': -0.1\}.*MaxRL\(lowest="):
        MaxRL()(rollout)
    assert_equals(MaxRL(lowest=-0.1)(rollout)[:, 0], [0, 1, -1])


@pytest.mark.parametrize("size", [2, 3, 6])
def test_maxrls_expected_gradient_is_that_of_the_log_pass_rates_series(size):
    """log p is −Σ (1 − p)ᵏ / k, and a group of G gives the gradient of the first G − 1 terms."""
    logit = torch.tensor(-1.3, requires_grad=True)
    groups = torch.tensor([*product([0.0, 1.0], repeat=size)])
    logprobs = torch.distributions.Bernoulli(logits=logit).log_prob(groups)
    rollout = rollout_of(*(play(reward, group=i) for i, group in enumerate(groups.tolist()) for reward in group))
    expected = logprobs.sum(dim=1).exp().detach() @ (MaxRL()(rollout).view(-1, size) * logprobs).mean(dim=1)
    series = -sum((1 - logit.sigmoid()) ** k / k for k in range(1, size))
    torch.testing.assert_close(*(torch.autograd.grad(each, logit) for each in (expected, series)))


def whiten(values):
    return [(value - mean(values)) / stdev(values) for value in values]


def test_reinforce_plus_plus_whitens_returns_over_all_tokens():
    rollout = rollout_of(play(1, 2), play(5), play(4, group=1, tokens=2), play(0, group=1))
    plain, baseline = ReinforcePlusPlus(), ReinforcePlusPlus(baseline=True)
    assert_equals(plain(rollout)[rollout.mask], whiten([3, 2, 5, 4, 4, 0]))
    assert_equals(baseline(rollout)[rollout.mask], whiten([-1, -1, 1, 2, 2, -2]))
    assert (plain.credit, plain.needs_groups) == ("token", False)
    assert (baseline.credit, baseline.needs_groups) == ("episode", True)


def test_gdpo_normalises_each_reward_before_weighing_it():
    terms = [(100, 0, 0), (200, 1, 0), (300, None, 0), (5, 5, 1), (5, 5, 1)]
    played = [play(0, group=group, rewards={"a": a, "b": b}) for a, b, group in terms]
    unscored = play(0, score=None, rewards={"a": 1e6})
    advantages = GDPO()(rollout_of(*played, unscored, reward_weights={"b": 2}))[:, 0]
    assert_equals(advantages[:5], whiten([-1 - 2 * 0.70711, 2 * 0.70711, 1, 0, 0]))
    assert not advantages[3:].any()


def test_gdpo_needs_named_rewards():
    with pytest.raises(LitRLError, match="named reward"):
        GDPO()(rollout_of(play(1), play(2)))


def test_gae_whitens_advantages_but_not_value_targets():
    rollout = replace(rollout_of(play(1, 2, 3)), values=torch.tensor([[0.5, 1, 1.5]]))
    assert_equals(GAE(gamma=0)(rollout), [[-1, 0, 1]], 1e-6)
    assert_equals(GAE(gamma=0, whiten=False)(rollout), [[0.5, 1, 1.5]], 1e-6)
    assert_equals(GAE(gamma=0).value_targets(rollout), [[1, 2, 3]], 1e-6)
    assert_equals(RLOO().value_targets(rollout), [[6, 5, 3]], 1e-6)
    with pytest.raises(LitRLError, match="critic"):
        GAE()(rollout_of(play(1)))


def naive_gae(rewards, values, gamma, lam):
    errors = [r + gamma * after - before for r, before, after in zip(rewards, values, [*values[1:], 0], strict=True)]
    return [sum((gamma * lam) ** k * error for k, error in enumerate(errors[t:])) for t in range(len(errors))]


@pytest.mark.parametrize(
    ("settings", "lams", "critic_lam"),
    [
        ({}, [1] * 5, 1),
        ({"lam": 0.7}, [0.7] * 5, 1),
        ({"lam": 0.7, "critic_lam": 0.0}, [0.7] * 5, 0),
        ({"lam": "adaptive"}, [0, 0, 0, 0.5, 0.9], 1),
        ({"lam": "adaptive", "length_alpha": 0.25, "critic_lam": 0.9}, [0, 0.75, 0.8, 0.9, 0.98], 0.9),
    ],
)
def test_the_advantages_and_the_targets_each_have_their_lambda(settings, lams, critic_lam):
    """The episodes that count have 1, 16, 20, 40 and 200 action tokens, some in two turns."""
    played = [play(1), play(), play(1, -2, tokens=8), play(3, score=None), play(2, tokens=20), play(0, 1, tokens=20)]
    rollout = rollout_of(*played, play(-1, tokens=200))
    rollout = replace(rollout, values=torch.randn(rollout.mask.shape, generator=torch.Generator().manual_seed(0)))
    estimator = GAE(0.99, whiten=False, **settings)
    advantages, errors = estimator(rollout), estimator.value_targets(rollout) - rollout.values
    assert not advantages[~rollout.mask].any()
    for row, lam in zip([0, 2, 4, 5, 6], lams, strict=True):
        mask = rollout.mask[row]
        episode = rollout.rewards[row, mask].tolist(), rollout.values[row, mask].tolist()
        assert_equals(advantages[row, mask], naive_gae(*episode, 0.99, lam))
        assert_equals(errors[row, mask], naive_gae(*episode, 0.99, critic_lam))


@pytest.mark.parametrize(
    "estimator",
    [GroupNormalized(), RLOO(), ReinforcePlusPlus(), ReinforcePlusPlus(True), GDPO(), GAE(), MaxRL(-7)],
    ids=repr,
)
@given(rollout=rollouts)
def test_padding_changes_nothing(estimator, rollout):
    def widen(tensor):
        return torch.nn.functional.pad(tensor, (0, 2))

    rollout = replace(rollout, values=rollout.rewards.cos())
    mask = widen(rollout.mask)
    spoiled = replace(
        rollout,
        spans=replace(rollout.spans, width=mask.shape[1]),
        rewards=widen(rollout.rewards).where(mask, nan),
        values=widen(rollout.values).where(mask, torch.inf),
    )
    for estimate in estimator, estimator.value_targets:
        torch.testing.assert_close(estimate(spoiled), widen(estimate(rollout)))
        assert not estimate(spoiled)[~mask].any()


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("credit", ["turn", "episode"])
def test_the_expected_gradient_is_proportional_to_the_exact_one(size, credit):
    """At each of up to three turns, the policy stops (0) or goes on (1). Every possible group is enumerated."""
    paths = [(0,), (1, 0), (1, 1, 0), (1, 1, 1)]
    reward = [[1.0, 0.5], [2.0, 0.25], [0.75, 3.0]]  # by turn and action; all positive, so that length matters
    logits = torch.tensor([[0.2, 0.9], [-0.3, 0.1], [0.5, -0.4]], requires_grad=True)
    logprobs = torch.zeros(len(paths), 3)
    for index, path in enumerate(paths):
        logprobs[index, : len(path)] = logits.log_softmax(dim=1)[range(len(path)), path]
    chances = logprobs.sum(dim=1).exp()
    played = [play(*(reward[turn][action] for turn, action in enumerate(path))) for path in paths]
    expected_return = chances @ torch.tensor([episode.total_reward for episode in played])
    (exact,) = torch.autograd.grad(expected_return, logits, retain_graph=True)

    groups = torch.tensor(list(product(range(len(paths)), repeat=size)))
    rollout = rollout_of(*(replace(played[path], group=i) for i, group in enumerate(groups) for path in group))
    group_chances = chances.detach()[groups].prod(dim=1)
    tokens = logprobs[groups.flatten()]
    weights = FixedLength(1).weights(rollout.mask) * len(groups)  # each group is an update of its own
    for estimator, factor in (GroupNormalized("none", credit), (size - 1) / size), (RLOO(credit), 1):
        losses = weights * Clipped()(tokens, tokens.detach(), estimator(rollout), rollout.mask)
        expected_loss = group_chances @ losses.view(len(groups), -1).sum(dim=1)
        (gradient,) = torch.autograd.grad(expected_loss, logits, retain_graph=True)
        torch.testing.assert_close(-gradient, factor * exact)
