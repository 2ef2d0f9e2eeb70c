from itertools import combinations
from math import nan
from statistics import fmean, pstdev, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics import MetricCollection

from lit_rl.errors import LitRLError
from lit_rl.functional import top_entropy_mask
from lit_rl.metrics import MaskedEntropy, MaskedKL, MeanReward, PassAtK, QuantileThreshold
from tests.support.padding import batches


def make_collection():
    return MetricCollection(
        {
            "entropy": MaskedEntropy(),
            "median": QuantileThreshold(0.5),
            "top": QuantileThreshold(0.8),
            "k1": MaskedKL("k1"),
            "k1_sequence": MaskedKL("k1", per="sequence"),
            "k2": MaskedKL("k2"),
        }
    )


def make_batch():
    """Six sequences, one of them empty, with NaN in the padding."""
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(5) < torch.tensor([[5], [1], [0], [3], [4], [2]])
    values, logprobs, ref_logprobs = torch.randn(3, 6, 5, generator=generator).where(mask, nan)
    logits = torch.randn(6, 5, 7, generator=generator).where(mask.unsqueeze(-1), nan)
    names = "logits_or_entropy", "values", "logprobs", "ref_logprobs", "mask"
    return dict(zip(names, (logits, values, logprobs, ref_logprobs, mask), strict=True))


def rows(batch, index):
    return {name: tensor[index] for name, tensor in batch.items()}


def expected(batch):
    tokens = rows(batch, batch["mask"])
    gap = tokens["logprobs"] - tokens["ref_logprobs"]
    return {
        "entropy": torch.distributions.Categorical(logits=tokens["logits_or_entropy"]).entropy().mean(),
        "median": tokens["values"].quantile(0.5),
        "top": tokens["values"].quantile(0.8),
        "k1": gap.mean(),
        "k1_sequence": gap.sum() / sum(any(row) for row in batch["mask"]),
        "k2": gap.square().mean() / 2,
    }


def test_a_collection_routes_keywords_and_pools_uneven_batches():
    batch, metrics = make_batch(), make_collection()
    for part in slice(0, 1), slice(1, 6):
        torch.testing.assert_close(metrics(**rows(batch, part)), expected(rows(batch, part)))
    torch.testing.assert_close(metrics.compute(), expected(batch))

    metrics.reset()
    metrics.update(**rows(batch, slice(3, 6)))
    torch.testing.assert_close(metrics.compute(), expected(rows(batch, slice(3, 6))))


def test_a_collection_keeps_metrics_apart_whose_first_states_coincide():
    batch, metrics = make_batch(), make_collection()
    metrics.update(**rows(batch, slice(2, 3)))  # no tokens, so every total and count is 0
    metrics.update(**batch)
    torch.testing.assert_close(metrics.compute(), expected(batch))


def test_entropies_serve_as_well_as_logits():
    assert MaskedEntropy()(torch.tensor([[1.0, 2.0, nan]]), torch.tensor([[1, 1, 0]])) == 1.5


@given(batches(), st.floats(0, 1), st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_threshold_keeps_the_very_tokens_of_top_entropy_mask(batch, fraction, dtype):
    entropy, mask = batch.spoil(batch.tensors[0]).to(dtype), batch.widen(batch.mask)
    threshold = QuantileThreshold(1 - fraction, sync_on_compute=False)
    for row in zip(entropy, mask, strict=True):
        threshold.update(*row)
    kept = mask & (entropy.float() >= threshold.compute().item())
    assert torch.equal(kept, top_entropy_mask(entropy, mask, fraction))


def test_casting_the_owner_to_bf16_loses_nothing():
    batch, metrics = make_batch(), make_collection()
    owner = torch.nn.Sequential(metrics).to(torch.bfloat16)
    metrics.update(**rows(batch, slice(0, 3)))
    owner.to(torch.bfloat16)
    metrics.update(**rows(batch, slice(3, 6)))
    torch.testing.assert_close(metrics.compute(), expected(batch))


def test_bf16_inputs_add_up_past_256():
    metric = MaskedEntropy().to(torch.bfloat16)
    for _ in range(300):
        metric.update(torch.ones(1, dtype=torch.bfloat16), torch.ones(1))
    assert metric.compute() == 1


def test_state_follows_the_device_and_holds_no_graph():
    assert MaskedKL().to("meta").count.is_meta
    batch, metrics = make_batch(), make_collection()
    metrics.update(**{name: x.requires_grad_(x.is_floating_point()) for name, x in batch.items()})
    assert not any(value.requires_grad for value in metrics.compute().values())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MaskedKL("k4"), "Unknown KL estimator"),
        (lambda: MaskedKL(per="episode"), "per must be"),
        (lambda: QuantileThreshold(80), "q must be"),
        (lambda: MaskedEntropy().update(torch.ones(2, 3, 7), torch.ones(2, 4)), "mask has shape"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(LitRLError, match=message):
        make()


def check_on_rank(rank, store):
    torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    batch = make_batch()
    uneven, no_tokens, no_update = (slice(0, 2), slice(2, 6)), (slice(0, 6), slice(2, 3)), (None, slice(0, 6))
    for shares in uneven, no_tokens, no_update:
        for name, metric in make_collection().to(torch.bfloat16).items():
            alone = MetricCollection({name: metric})
            if shares[rank] is not None:
                alone.update(**rows(batch, shares[rank]))
            torch.testing.assert_close(alone.compute()[name], expected(batch)[name])
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_give_the_value_of_one(tmp_path):
    torch.multiprocessing.spawn(check_on_rank, args=((tmp_path / "store").as_uri(),), nprocs=2)


@given(st.lists(st.lists(st.none() | st.sampled_from([-1.0, 0.0, 0.5, 1.0, 3.0]), min_size=1, max_size=5), min_size=1))
def test_reward_and_pass_at_k_over_batches_are_those_of_plain_counting(groups):
    reward, passing = MeanReward(), PassAtK(2, pass_reward=1.0)
    for batch in filter(None, (groups[:2], groups[2:])):  # whose ids both start at 0
        scores = torch.tensor([torch.nan if x is None else x for group in batch for x in group])
        for metric in (reward, passing):
            metric.update(scores, torch.tensor([number for number, group in enumerate(batch) for _ in group]))
    scored = list(filter(None, ([x for x in group if x is not None] for group in groups)))
    every = [x for group in scored for x in group]
    chances = [fmean(max(pair) >= 1 for pair in combinations(group, 2)) for group in scored if len(group) > 1]

    def error(values):
        return stdev(values) / len(values) ** 0.5 if len(values) > 1 else torch.nan

    found = reward.compute(), reward.deviation(), reward.standard_error(), passing.compute(), passing.standard_error()
    expected = [*((fmean(every), pstdev(every)) if every else [torch.nan] * 2), error(list(map(fmean, scored)))]
    expected += [fmean(chances or [torch.nan]), error(chances)]
    assert list(map(float, found)) == pytest.approx(expected, abs=1e-5, nan_ok=True)
