"""The reference for learning: a rollout's updates as plain loops over episodes and tokens."""

from copy import deepcopy
from dataclasses import dataclass
from math import exp, inf, log, sqrt
from statistics import fmean, geometric_mean, stdev, variance

import numpy as np
import pytest
import torch

from lit_rl import PPO
from lit_rl.keys import Stream
from lit_rl.modules.split import minibatches
from tests.support.naive import assert_same_gradient, naive_scores, naive_values
from tests.support.runs import simple_module, tiny, trace

ESTIMATORS = {"kl": lambda d: d, "abs": abs, "mse": lambda d: d * d / 2, "low_var_kl": lambda d: torch.e**-d + d - 1}


def naive_dppo(logprob, sampled, advantage, divergence, low, high, cap):
    """One token's loss, where `logprob` is a tensor and the rest are numbers."""
    p, q = exp(logprob.item()), exp(sampled)
    moved = abs(p - q)
    if divergence == "kl":
        moved = q * log(q / p) + (1 - q) * log(max(1 - q, 1e-8) / max(1 - p, 1e-8))
    dropped = (advantage > 0 and p > q and moved > high) or (advantage < 0 and p < q and moved > low)
    return -(not dropped) * min(p / q, cap) * advantage * logprob


@dataclass
class Token:
    turn: int
    reward: float
    old: float
    reference: float
    sampled: float | None
    entropy: float
    value: float
    advantage: float = 0.0
    target: float = 0.0
    masked: bool = False


@dataclass
class NaiveLearner:
    """PPO if it has a value head, and otherwise GRPO. It trains with SGD, and its fields are the modules' arguments."""

    policy: torch.nn.Module
    critic: torch.nn.Module | None
    head: torch.nn.Module | None
    reference: torch.nn.Module
    lr: float
    kl_coef: float
    kl_in: str
    kl_estimator: str
    critic_lr: float = 0.0
    value_head_lr: float = 0.0
    temperature: float = 1.0
    epsilon: float = 0.2
    gamma: float = 1.0
    lam: float = 1.0
    critic_lam: float = 1.0
    center_values: bool = True
    value_coef: float = 0.5
    value_clip: float | None = 0.2
    entropy_coef: float = 0.0
    top_entropy_fraction: float = 1.0
    mask_truncated: bool = False
    importance_cap: float | None = None
    max_token_ratio: float = inf
    max_sequence_ratio: float = inf
    max_grad_norm: float | None = 1.0
    dppo: tuple | None = None  # the last four arguments of `naive_dppo`
    maxrl: bool = False

    def __post_init__(self):
        self.policy, self.critic, self.head = deepcopy((self.policy, self.critic, self.head))
        parts = [(self.policy, self.lr), (self.critic, self.critic_lr), (self.head, self.value_head_lr)]
        self.rates = [(weight, lr) for part, lr in parts if part is not None for weight in part.parameters()]
        self.centered = self.head is not None and self.center_values

    @property
    def weights(self):
        return torch.cat([weight.detach().flatten() for weight, _ in self.rates])

    def learn(self, episodes, minibatches):
        """Update on each minibatch, a set of groups. Give the mean loss and gradient norm, and the episodes' KL."""
        played = [(episode, self._tokens(episode)) for episode in episodes if episode.score is not None]
        (self._maxrl if self.maxrl else self._group_advantages if self.head is None else self._gae)(played)
        entropies = [token.entropy for _, tokens in played for token in tokens]
        threshold = np.quantile(entropies, 1 - self.top_entropy_fraction)
        counted = [(e, tokens) for e, tokens in played if not (self.mask_truncated and e.truncated)]
        offset = fmean(t.target - t.value for _, tokens in counted for t in tokens) if self.centered else 0
        for token in (token for _, tokens in counted for token in tokens):
            token.target -= offset
        updates = [self._update([(e, t) for e, t in counted if e.group in groups], threshold) for groups in minibatches]
        if self.centered:
            self.head.bias.data += offset
        kl = fmean(sum(token.old - token.reference for token in tokens) for _, tokens in played)
        return dict(zip(["loss", "grad_norm"], map(fmean, zip(*updates, strict=True)), strict=True)) | {"kl": kl}

    def _scores(self, episode):
        logprobs, entropy, hidden = naive_scores(self.policy, episode, self.temperature)
        hidden = hidden if self.critic is None else naive_scores(self.critic, episode)[2]
        return logprobs, entropy, torch.zeros_like(logprobs) if self.head is None else naive_values(self.head, hidden)

    @torch.no_grad()
    def _tokens(self, episode):
        old, entropy, values = (scores.tolist() for scores in self._scores(episode))
        reference = naive_scores(self.reference, episode, self.temperature)[0].tolist()
        tokens = []
        for turn, step in enumerate(episode.steps):
            for place in range(len(step.action_ids)):
                t, sampled = len(tokens), step.logprobs and step.logprobs[place]
                seen = step.entropies[place] if step.entropies else entropy[t]
                penalty = ESTIMATORS[self.kl_estimator](old[t] - reference[t]) if self.kl_in == "reward" else 0.0
                tokens.append(Token(turn, -self.kl_coef * penalty, old[t], reference[t], sampled, seen, values[t]))
            tokens[-1].reward += step.reward or 0.0
        tokens[-1].reward += episode.score
        ratios = [1.0 if token.sampled is None else exp(token.old - token.sampled) for token in tokens]
        for token, ratio in zip(tokens, ratios, strict=True):
            bounds = (ratio, self.max_token_ratio), (geometric_mean(ratios), self.max_sequence_ratio)
            token.masked = any(not 1 / most <= ratio <= most for ratio, most in bounds)
        return tokens

    def _gae(self, played):
        for _, tokens in played:
            advantage = error = next_value = 0.0
            for token in reversed(tokens):
                delta = token.reward + self.gamma * next_value - token.value
                advantage = delta + self.gamma * self.lam * advantage
                error = delta + self.gamma * self.critic_lam * error
                token.advantage, token.target, next_value = advantage, error + token.value, token.value
        every = [token for _, tokens in played for token in tokens]
        mean, spread = fmean(t.advantage for t in every), sqrt(variance(t.advantage for t in every) + 1e-8)
        for token in every:
            token.advantage = (token.advantage - mean) / spread

    def _group_advantages(self, played):
        for group in {episode.group for episode, _ in played}:
            members = [tokens for episode, tokens in played if episode.group == group]
            turns = range(1 + max(tokens[-1].turn for tokens in members))
            returns = [[sum(t.reward for t in tokens if t.turn >= turn) for tokens in members] for turn in turns]
            scale = max(map(stdev, returns)) + 1e-6 if len(members) > 1 else inf
            played_in = [episode for episode, _ in played if episode.group == group]
            earned = [
                [e.score * (turn < len(e.steps)) + sum(s.reward or 0 for s in e.steps[turn:]) for e in played_in]
                for turn in turns
            ]
            if self.kl_in == "reward" and all(max(each) - min(each) < 1e-6 for each in earned):
                scale = 1.0  # only the penalties differ
            for member, tokens in enumerate(members):
                for token in tokens:
                    token.advantage = (returns[token.turn][member] - fmean(returns[token.turn])) / scale

    def _maxrl(self, played):
        def penalty(episode, tokens):
            return sum(token.reward for token in tokens) - episode.total_reward

        for episode, tokens in played:
            peers = [each for each in played if each[0].group == episode.group]
            mean = fmean(peer.total_reward for peer, _ in peers)
            advantage = episode.total_reward / mean - 1 if mean else 0.0
            for token in tokens:
                token.advantage = advantage + penalty(episode, tokens) - fmean(penalty(*peer) for peer in peers)

    def _update(self, played, threshold):
        losses = [
            self._token_loss(token, *scores, threshold)
            for episode, tokens in played
            for token, *scores in zip(tokens, *self._scores(episode), strict=True)
        ]
        loss = sum(losses) / len(losses)
        rates = [(weight, lr) for weight, lr in self.rates if not (self.centered and weight is self.head.bias)]
        grads = torch.autograd.grad(loss, [weight for weight, _ in rates], materialize_grads=True)
        norm = sqrt(sum(grad.square().sum().item() for grad in grads))
        for (weight, lr), grad in zip(rates, grads, strict=True):
            weight.data -= lr * grad * min(1.0, (self.max_grad_norm or inf) / norm)
        return loss.item(), norm

    def _token_loss(self, token, logprob, entropy, value, threshold):
        ratio = (logprob - token.old).exp()
        loss = -min(ratio * token.advantage, ratio.clamp(1 - self.epsilon, 1 + self.epsilon) * token.advantage)
        if self.dppo:
            sampled = token.old if token.sampled is None else token.sampled
            loss = naive_dppo(logprob, sampled, token.advantage, *self.dppo)
        if self.importance_cap and token.sampled is not None:
            loss = loss * min(exp(token.old - token.sampled), self.importance_cap)
        if token.entropy < threshold or token.masked:
            loss = 0.0
        if self.kl_in == "loss":
            loss = loss + self.kl_coef * ESTIMATORS[self.kl_estimator](logprob - token.reference)
        if self.head is not None:
            reach = self.value_clip or inf
            clipped = token.value + (value - token.value).clamp(-reach, reach)
            loss = loss + self.value_coef * max((value - token.target) ** 2, (clipped - token.target) ** 2) / 2
        return loss - self.entropy_coef * entropy


def check(algorithm, family="llama", steps=1, epochs=1, parts=1, data=None, module=None, naive=None, **shared):
    """Train a module and the naive learner on the same episodes. `module` and `naive` are for one of them alone."""
    kl = {"kl_in": "reward", "kl_estimator": "kl"}
    defaults = kl if algorithm is PPO else {"kl_in": "loss", "kl_estimator": "low_var_kl"}
    shared = {"lr": 0.1, "kl_coef": 0.3} | ({"value_head_lr": 0.05} if algorithm is PPO else {}) | shared
    module = {"optimizer": torch.optim.SGD, "epochs": epochs, "minibatches": parts} | (module or {})
    run = trace(simple_module(algorithm, family, **shared | module), data, max_steps=steps, nudge=0.03)

    learner = NaiveLearner(*run.start, tiny(family), **defaults | shared | (naive or {}))
    for step, rollout in enumerate(run.rollouts):
        keys = [(0, Stream.MINIBATCHES, step, epoch) for epoch in range(epochs)]
        order = [set(rollout.group_ids[rows].tolist()) for key in keys for rows in minibatches(rollout, parts, key)]
        for name, expected in learner.learn(rollout.episodes, order).items():
            if name != "kl" or shared["kl_coef"]:
                assert run.logged(name)[step] == pytest.approx(expected, rel=1e-3, abs=1e-4), name
    assert_same_gradient(run.weights[-1] - run.weights[0], learner.weights - run.weights[0], 3e-4)
    return run
