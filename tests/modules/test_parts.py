"""The user's own loss terms and metrics."""

from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean

import pytest
import torch
from torchmetrics import Metric, MetricCollection, SumMetric

from lit_rl import GRPO, PPO, LitRLError
from lit_rl.losses import LossTerm
from lit_rl.metrics import MaskedEntropy, MaskedKL
from tests.support.naive import assert_same_gradient, gradients, naive_scores
from tests.support.parts import Between, Tokens
from tests.support.runs import ROWS, TOKENIZER, make_data, make_trainer, simple_module, trace, validate
from tests.support.sampling import Echo
from tests.support.tiny import make_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


def flat(completions):
    return [0.0] * len(completions)


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
@pytest.mark.parametrize("family", ["gpt2", "lfm2"])
def test_a_term_trains_as_a_loop_over_episodes_would(family, micro_batch_tokens):
    teacher = make_model(family, TOKENIZER, seed=1)
    module = simple_module(losses=[Between(teacher)], rewards=flat, micro_batch_tokens=micro_batch_tokens)
    run = trace(module, nudge=0.03)
    policy, losses, gaps = run.start[0], [], []
    for episode in run.episodes:
        logprobs, entropy, _ = naive_scores(policy, episode)
        taught, start = (
            naive_scores(model, episode)[0].detach() for model in (teacher, make_model("llama", TOKENIZER))
        )
        gaps.append(logprobs - taught)
        losses.append(gaps[-1] ** 2 + entropy * start)
    loss = torch.cat(losses).mean()
    (0.5 * loss).backward()
    assert_same_gradient(run.raw_gradients[0], gradients(policy))
    expected = {"losses/between": loss, "loss": loss / 2, "losses/between/gap": torch.cat(gaps).mean()}
    for name, value in expected.items():
        assert run.logged(name) == [pytest.approx(value.item(), abs=1e-4)]
    assert all(weight.grad is None for weight in teacher.parameters())


def test_the_built_in_terms_add_up_to_the_loss():
    run = trace(simple_module(PPO, kl_in="loss", kl_coef=0.3, entropy_coef=0.1, value_coef=0.7), nudge=0.03)
    weights = {"losses/policy": 1, "losses/kl": 0.3, "losses/entropy": 0.1, "value_loss": 0.7}
    assert run.logged("loss") == [pytest.approx(sum(w * run.logged(name)[0] for name, w in weights.items()), abs=1e-6)]
    assert run.logged("losses/entropy") == [pytest.approx(-run.logged("entropy")[0], abs=1e-4)]


def test_at_weight_0_a_term_and_its_passes_are_left_out_until_it_is_raised():
    teacher, passes = make_model("gpt2", TOKENIZER), []
    teacher.transformer.wte.register_forward_hook(lambda *_: passes.append(module.global_step))
    module = simple_module(losses=[term := Between(teacher, weight=0)])
    module.on_train_start, module.on_train_batch_end = passes.clear, lambda *_: setattr(term, "weight", 1)
    assert ["train/losses/between" in metrics for metrics in trace(module, max_steps=2).metrics] == [False, True]
    assert passes == [1]


@dataclass
class Simple(LossTerm):
    function: object
    needs: object = ()

    def __call__(self, batch):
        return self.function(batch)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ([Simple(lambda batch: batch.logprobs.sum())], "a number for each token"),
        ([Simple(lambda batch: batch.entropy)], "reads 'entropy'.*`needs`"),
        ([Simple(lambda batch: batch.frozen("reference"))], "reads 'reference'.*`needs`"),
        ([Simple(None, ["values"])], "can list only"),
        ([Simple(None, "entropy")], "can list only"),
        ([Simple(None), Simple(None)], "Two loss terms are named 'simple'"),
        ([Simple], "must be an instance"),
        (Simple(None), "must be a list"),
        ([Between(make_model("t5", TOKENIZER))], "teacher '' can't read the policy's tokens"),
    ],
)
def test_a_mistake_in_a_term_is_named(losses, message):
    with pytest.raises(LitRLError, match=message):
        trace(simple_module(losses=losses))


class Extremes(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("seen", [], dist_reduce_fx="cat")

    def update(self, rewards, mask, advantages=None):
        self.seen.append((rewards if advantages is None else advantages)[mask])

    def compute(self):
        return dict(zip(("least", "most"), torch.cat(self.seen).aminmax(), strict=True))


@pytest.mark.parametrize("holder", [dict, MetricCollection])
def test_metrics_cover_each_step_and_the_whole_validation_set(holder):
    metrics = holder({"tokens": Tokens(), "range": Extremes(), "h": MaskedEntropy(), "kl": MaskedKL(per="sequence")})
    module, data = simple_module(metrics=metrics, environment=Echo), make_data(validate=True, val_batch_size=2)
    owned = [id(each) for each in module.modules() if isinstance(each, Metric)]
    run = trace(module, data, max_steps=2, val_check_interval=1, num_sanity_val_steps=2, nudge=0.03)
    assert owned == [id(each) for each in module.modules() if isinstance(each, Metric)]
    assert run.logged("metrics/tokens") == [rollout.mask.sum() for rollout in run.rollouts]
    assert run.logged("metrics/range/most") == [rollout.advantages[rollout.mask].max() for rollout in run.rollouts]
    assert (run.logged("metrics/h"), run.logged("metrics/kl")) == (run.logged("entropy"), run.logged("kl"))

    found, episodes = module.last_evaluation, [each for batch in make_trainer().predict(module, data) for each in batch]
    entropies = [x for episode in episodes for x in naive_scores(module.networks.policy.model, episode)[1].tolist()]
    assert found["val/metrics/tokens"] == len(entropies)
    assert found["val/metrics/h"] == found["val/entropy"] == pytest.approx(fmean(entropies))
    assert found["val/metrics/range/least"] == min(x for episode in episodes for x in episode.action_rewards)
    assert "val/metrics/kl" not in found
    assert module.episode_metrics["val"].reward.compute() == found["val/reward"]
    assert not any(name.startswith("episode_metrics") for name in deepcopy(module).state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics": {"sum": SumMetric()}}, "'sum' takes 'value'.*It can name rollout"),
        ({"metrics": {"f": flat}}, "must be a torchmetrics Metric"),
        ({"metrics": [Tokens()]}, "dict of Metrics"),
        (
            {"metrics": {"n": Tokens()}, "rewards": lambda prompts, log_metric: log_metric("n", 1) or flat(prompts)},
            "both log",
        ),
        ({"metrics": {"all": type("All", (Extremes,), {"compute": lambda self: self.seen[0]})()}}, "one number"),
    ],
)
def test_a_mistake_in_a_metric_is_named(settings, message):
    with pytest.raises(LitRLError, match=message):
        trace(simple_module(GRPO, **settings))


def test_pass_at_k_follows_a_later_change_of_val_samples():
    module = simple_module(val_samples=2)
    module.settings.val_samples = 4
    metrics = validate(module, make_data([row["prompt"] for row in ROWS], validate=True))
    assert {"val/pass_at_1", "val/pass_at_2", "val/pass_at_4"} < set(metrics)
