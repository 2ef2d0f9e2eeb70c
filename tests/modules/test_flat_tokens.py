"""Cost follows real tokens, and the padded tables are there for whoever asks."""

from dataclasses import dataclass, replace

import pytest
import torch
from lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torchmetrics import MeanMetric

from lit_rl import GRPO, PPO, Sampling, StopReason
from lit_rl.advantages import GAE, GDPO, RLOO, GroupNormalized, ReinforcePlusPlus
from lit_rl.aggregations import SequenceMean, TokenMean
from lit_rl.callbacks import EpisodeLog, SampleLog, Summary
from lit_rl.errors import LitRLError
from lit_rl.losses import Distillation, LossTerm
from lit_rl.metrics import MaskedEntropy, MaskedKL
from lit_rl.models.scorer import Scores, TokenScorer
from lit_rl.objectives import GSPO
from lit_rl.samplers import Completion, Progress, Sampler
from tests.support.runs import Echo, assert_same, fit, make_data, make_module, tiny

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

LONG, SHORT, GROUP = 2000, 3, 32
TOKENS = LONG + SHORT * 5 * GROUP  # or fewer, in a step or a validation


class LongTail(Sampler):
    """The first turn after each update is long."""

    def update_weights(self, policy, version):
        self.done, self.length = [], LONG

    def submit(self, request):
        length, self.length = self.length, SHORT
        tokens, numbers = (5 + request.episode[-1] % 5,) * length, (-0.5,) * length
        self.done.append(Completion(request.episode, tokens, numbers, None, StopReason.LENGTH, (0,) * length))

    def poll(self):
        done, self.done = self.done, []
        return Progress(done, len(done), 0)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def without_a_model(scorer, pack, *args, **kwargs):
    scores = next(scorer.parameters()).flatten()[0].expand(len(pack.actions))
    return Scores(scores - 1, scores + 1, None if scorer.value_head is None else scores)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (GRPO, {"top_entropy_fraction": 0.5, "metrics": {"k": MaskedKL(per="sequence"), "e": MaskedEntropy()}}),
        (GRPO, {"advantage": RLOO(), "objective": GSPO(), "aggregation": SequenceMean(), "minibatches": 2}),
        (
            GRPO,
            {"advantage": GDPO(), "entropy_coef": 0.1, "losses": [Distillation(tiny(max_position_embeddings=4096))]},
        ),
        (GRPO, {"advantage": ReinforcePlusPlus(), "kl_in": "reward"}),
        (PPO, {}),
    ],
)
def test_a_long_episode_costs_its_own_tokens(monkeypatch, tmp_path, algorithm, settings):
    largest, lengths = LargestTensor(), []

    class Watch(Callback):
        def on_train_start(self, *_):
            monkeypatch.setattr(TokenScorer, "forward", without_a_model)
            largest.__enter__()

        def on_train_batch_end(self, trainer, module, outputs, *_):
            lengths.extend(episode.action_length for episode in outputs["rollout"].episodes)

        def on_exception(self, *_):
            largest.__exit__(None, None, None)

        on_train_end = on_exception

    monkeypatch.setattr("lit_rl.modules.split.TABLE_CELLS", 2 * TOKENS)
    sizes = {"group_size": GROUP, "val_samples": GROUP, "sampling": Sampling(LONG), "micro_batch_tokens": 2 * TOKENS}
    module = make_module(algorithm, tiny(max_position_embeddings=4096), sampler=LongTail(), **sizes, **settings)
    callbacks = Summary(), EpisodeLog(episodes=None), SampleLog(), Watch()
    record = fit(
        module, make_data(validate=True), *callbacks, max_steps=1, val_check_interval=1, default_root_dir=tmp_path
    )
    assert sorted(lengths) == [SHORT] * (3 * GROUP - 1) + [LONG]
    assert record.evaluations
    assert LONG <= largest.size <= 4 * TOKENS  # where a table of all has 3 × GROUP × LONG cells


def test_a_subclass_of_a_built_in_part_gets_tables_and_has_the_last_word():
    class Halved(GAE):
        def __call__(self, rollout):
            return super().__call__(rollout).where(rollout.mask, torch.nan) / 2

        def value_targets(self, rollout):
            return super().value_targets(rollout).where(rollout.mask, torch.nan)

    class Doubled(TokenMean):
        def weights(self, mask):
            assert mask.ndim == 2
            return 2 * super().weights(mask)

    mine, usual = (
        fit(make_module(PPO, environment=Echo, advantage=advantage, aggregation=aggregation), max_steps=1).metrics[0]
        for advantage, aggregation in [(Halved(whiten=False), Doubled()), (GAE(whiten=False), TokenMean())]
    )
    assert mine["train/losses/policy"] == pytest.approx(usual["train/losses/policy"])
    assert mine["train/value_loss"] == pytest.approx(2 * usual["train/value_loss"])


def test_an_estimator_can_hand_reshaped_rewards_to_a_built_in_one():
    class Negated(RLOO):
        def __call__(self, rollout):
            return -super().__call__(replace(rollout, rewards=-rollout.rewards))

    assert_same(*(fit(make_module(environment=Echo, advantage=kind()), max_steps=1) for kind in (Negated, RLOO)))


def test_advantages_of_another_shape_are_refused():
    class ByEpisode(GroupNormalized):
        def __call__(self, rollout):
            return rollout.scores

    with pytest.raises(LitRLError, match=r"ByEpisode.* shape \(12,\).*each place in rollout.mask"):
        fit(make_module(advantage=ByEpisode()), max_steps=1)


def test_a_users_term_and_metric_get_tables_as_wide_as_the_rollouts():
    narrower = []

    @dataclass
    class Reader(LossTerm):
        def reaches(self, rollout):
            return rollout.scored[:, None]

        def __call__(self, batch):
            narrower.append(not batch.mask[:, -1].any())
            assert torch.equal(batch.mask, batch.rollout.mask[batch.rows])
            assert torch.equal(batch.take(batch.rollout.advantages), batch.advantages)
            assert torch.equal(batch.take(batch.rollout.frozen_logprobs["reference"]), batch.frozen("reference"))
            return 0 * batch.logprobs

    class Length(MeanMetric):
        def update(self, mask, entropy, rollout):
            assert torch.equal(entropy, rollout.entropy)
            super().update(mask.sum(dim=1).float())

    metrics = {"length": Length(), "kl": MaskedKL(per="sequence")}
    module = make_module(environment=Echo, losses=[Reader()], metrics=metrics, micro_batch_tokens=24)
    logged = fit(module, max_steps=1).metrics[0]
    assert any(narrower)
    assert logged["train/metrics/length"] == pytest.approx(logged["train/completion_length"])
    assert logged["train/metrics/kl"] == logged["train/kl"]
