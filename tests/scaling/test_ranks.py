"""One process, two under DDP and two under FSDP2 make the same run."""

from functools import cache

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_rl import PPO
from lit_rl.checkpoints import export
from lit_rl.samplers import VLLMServer
from tests.released.runs import assert_logs
from tests.scaling.pair import (
    JOBS,
    STRATEGIES,
    Pair,
    ahead_locally,
    by_name,
    critic_by_name,
    evaluated,
    in_4_bits,
    mixed,
    play,
    reward_model_saved,
    saved,
    with_pictures,
    with_tower,
)
from tests.scaling.scenarios import FAST, SCENARIOS
from tests.support.engines import ON_ENGINES, save_policy
from tests.support.pairs import TEXTS, classified
from tests.support.runs import PROMPTS, TOKENIZER, assert_same, fit, logits, make_module, tiny
from tests.support.stand_in import StandIn

pytestmark = [pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning"), pytest.mark.timeout(900)]

FAST_JOBS = [
    *(scenario.__name__ for scenario in FAST),
    "shares_held",
    "saved",
    "as_released",
]
alone = cache(play)
either_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Gives the pair of processes that ran a job. The fast jobs share one, and so do most of the slow."""
    lots = [
        FAST_JOBS,
        ["served"],
        ["colocated"],
        ["with_pictures"],
        ["ahead_locally", "ahead_while_learning", "signal_before_validation"],
    ]
    lots.append([job for job in JOBS if not any(job in lot for lot in lots)])

    @cache
    def run(lot):
        return Pair(tmp_path_factory.mktemp("pair"), lots[lot], timeout=800 if lot else 280)

    return lambda job: run(next(lot for lot, jobs in enumerate(lots) if job in jobs))


@either_strategy
@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in FAST_JOBS else pytest.mark.slow) for n in SCENARIOS])
def test_two_ranks_make_the_run_of_one(pair, name, strategy):
    expected = alone(name)
    assert any(gradient.any() for update in expected.gradients for gradient in update.values())
    first, second = pair(name).results(name, strategy)
    assert_same(first, expected)
    assert_same(second, first, tolerance=0)


def test_the_scenarios_reach_their_corners():
    def column(name, metric):
        return alone(name).logged(f"{metric}")

    assert len(set(alone("grpo").kl_coefs)) == 3
    assert min(column("grpo", "grad_norm")) > 0.1  # clipped
    assert column("separate_critic", "updates") == [3, 1, 1]  # a warm-up, then early stops
    assert not any(".policy." in name for name in alone("separate_critic").gradients[0])
    assert [bool(update) for update in alone("rank_without_useful_tokens").gradients] == [True, False, True]
    assert min(column("multi_turn_lora", "turns")) > 1
    assert [abs(kl) > 1e-5 for kl in column("multi_turn_lora", "kl")] == [False, True, False]  # refreshed


@either_strategy
def test_validation_counts_each_example_once(pair, strategy):
    for record in pair("grpo").results("grpo", strategy):
        assert sorted(prompt for prompt, _ in record.validated) == sorted(2 * PROMPTS)
        assert [metrics["val/episodes"] for metrics in record.evaluations] == [10]


@pytest.mark.parametrize(("strategy", "share"), [("ddp", 1.0), ("fsdp2", 0.5)])
def test_what_each_rank_holds(pair, strategy, share):
    for shares in pair("shares_held").results("shares_held", strategy):
        held = "policy", "critic", "reference", "teacher", "optimizer"
        assert shares == pytest.approx(dict.fromkeys(held, share), abs=0.01)


@either_strategy
def test_save_pretrained_writes_the_whole_trained_policy(pair, strategy, tmp_path):
    expected = saved(tmp_path)
    pair("saved").results("saved", strategy)
    folder, load = pair("saved").folder / "saved" / strategy, AutoModelForCausalLM.from_pretrained
    close = {"atol": 1e-3, "rtol": 0}
    assert not torch.allclose(expected, logits(tiny()), **close)
    torch.testing.assert_close(logits(load(folder / "merged")), expected, **close)
    torch.testing.assert_close(logits(PeftModel.from_pretrained(tiny(), folder / "adapter")), expected, **close)
    torch.testing.assert_close(logits(load(folder / "whole")), logits(load(tmp_path / "whole")), **close)
    assert AutoTokenizer.from_pretrained(folder / "whole").chat_template == TOKENIZER.chat_template


@pytest.mark.slow
@either_strategy
def test_a_reward_model_of_two_ranks_resumes_and_exports_as_that_of_one(pair, strategy, tmp_path):
    job = "reward_model_saved"
    folder = pair(job).folder / job / strategy
    for kind, expected in reward_model_saved(tmp_path).items():
        scores = pair(job).results(job, strategy)[0][kind]
        assert scores == pytest.approx(expected, abs=1e-3)
        export(folder / f"{kind}-2.ckpt", tmp_path / f"{kind}-exported")
        for written in (folder / kind, tmp_path / f"{kind}-exported"):
            assert classified(written, TEXTS) == pytest.approx(scores, abs=1e-5)


@pytest.mark.slow
def test_under_fsdp2_one_rank_reads_the_model_and_each_its_own_rows_of_a_checkpoint(pair, tmp_path):
    expected = by_name(tmp_path)[0]
    for rank, (records, reads, share) in enumerate(pair("by_name").results("by_name", "fsdp2")):
        assert reads == (0 if rank else 6)
        assert share == pytest.approx(0.5, abs=0.04)
        for found, wanted in zip(records, expected, strict=True):
            assert_same(found, wanted)


@pytest.mark.slow
@either_strategy
def test_a_critic_starts_from_a_reward_model_and_resumes(pair, strategy, tmp_path):
    expected = critic_by_name(tmp_path)
    for records in pair("critic_by_name").results("critic_by_name", strategy):
        for found, wanted in zip(records, expected, strict=True):
            assert_same(found, wanted)


@pytest.mark.slow
@either_strategy
def test_all_ranks_take_the_defaults_of_the_smallest_card(pair, strategy):
    assert pair("unequal_cards").results("unequal_cards", strategy) == [(512, 5e8)] * 2


@either_strategy
def test_two_ranks_log_and_resume_as_the_first_release_did(pair, strategy):
    for record, logs in pair("as_released").results("as_released", strategy)[0].items():
        assert_logs(logs, record)


@pytest.mark.slow
@either_strategy
def test_a_rank_that_finishes_early_outwaits_the_devices_time_out(pair, strategy):
    for found in pair("late_rank").results("late_rank", strategy):
        assert_same(found, fit(make_module(), max_steps=1))


@pytest.mark.slow
@either_strategy
def test_the_cuda_back_ends_code_runs_on_several_ranks(pair, strategy):
    expected = fit(make_module(PPO, tiny(tie_word_embeddings=True)), max_steps=2)
    for found, off in pair("on_cuda_code").results("on_cuda_code", strategy):
        assert off == {"CUDA graphs"}
        assert_same(found, expected)


@pytest.mark.slow
@either_strategy
def test_validate_and_predict_after_a_fit(pair, strategy):
    metrics, predictions = evaluated(None)
    assert [prompt for batch in predictions for prompt, _ in batch] == PROMPTS
    for result in pair("evaluated").results("evaluated", strategy):
        assert result == (pytest.approx(metrics), predictions)


@pytest.mark.slow
@either_strategy
def test_mixed_precision_agrees_up_to_its_rounding(pair, strategy):
    for found, _, expected in zip(*pair("mixed").results("mixed", strategy), mixed(None), strict=True):
        assert found.samples[0] == expected.samples[0]
        ours, theirs = (torch.cat([g.flatten() for g in run.gradients[0].values()]) for run in (found, expected))
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.1 * theirs.norm()
        assert all(metrics["train/updates"] == 2 and metrics["train/policy_kl"] > 0 for metrics in found.metrics)


@pytest.mark.slow
@either_strategy
def test_a_mistake_on_one_rank_is_raised_on_all(pair, strategy):
    for reward, seeds in pair("refusals").results("refusals", strategy):
        assert "ZeroDivisionError" in reward
        assert "seeds are [0, 1]" in seeds


@pytest.mark.slow
@either_strategy
def test_a_model_with_a_tower_trains_resumes_and_exports_on_two_ranks(pair, strategy, tmp_path):
    expected = with_tower(tmp_path)
    for records in pair("with_tower").results("with_tower", strategy):
        for found, wanted in zip(records, expected, strict=True):
            assert_same(found, wanted)
    folder, load = pair("with_tower").folder / "with_tower" / strategy, AutoModelForCausalLM.from_pretrained
    for kind in ("whole", "lora"):
        export(folder / f"{kind}-resumed.ckpt", tmp_path / f"{kind}-exported")
        for written in (folder / kind, tmp_path / f"{kind}-exported"):
            torch.testing.assert_close(
                load(written).state_dict(), load(tmp_path / kind).state_dict(), rtol=0, atol=1e-3
            )


@pytest.mark.slow
def test_pictures_on_two_ranks_of_which_one_has_only_text(pair, tmp_path):
    expected = with_pictures(tmp_path)
    for strategy in STRATEGIES:
        for records in pair("with_pictures").results("with_pictures", strategy):
            for found, wanted in zip(records, expected, strict=True):
                assert_same(found, wanted)


@pytest.mark.slow
def test_qlora_runs_under_ddp_and_fsdp2_refuses_it(pair, tmp_path):
    (expected,) = in_4_bits(tmp_path)
    for (record,) in pair("in_4_bits").results("in_4_bits", "ddp"):
        assert_same(record, expected)
    for (refusal,) in pair("in_4_bits").results("in_4_bits", "fsdp2"):
        assert "can't shard the policy's 4-bit weights" in refusal


@pytest.mark.slow
@either_strategy
def test_two_ranks_on_a_server_make_the_run_of_one_and_fail_together(pair, strategy, tmp_path):
    with StandIn(save_policy(tmp_path)) as server:
        expected = [
            fit(*run(server.name, VLLMServer(server.url)), max_steps=2, val_check_interval=2) for run in ON_ENGINES
        ]
    for records, last in pair("served").results("served", strategy):
        assert last.endswith("1")
        for found, alone in zip(records, expected, strict=True):
            for metrics in (*found.metrics, *alone.metrics):
                assert metrics["train/staleness"] <= 1
                metrics["train/staleness"] = 0  # clocks decide it
            assert_same(found, alone)


@pytest.mark.slow
@either_strategy
def test_with_weights_that_stay_put_two_ranks_that_sample_ahead_play_the_episodes_of_one(pair, strategy):
    expected = ahead_locally(None, by=0)
    for records in pair("ahead_locally").results("ahead_locally", strategy):
        for found, wanted in zip(records, expected, strict=True):
            assert (found.samples, found.validated) == (wanted.samples, wanted.validated)


@pytest.mark.slow
@either_strategy
def test_two_ranks_that_learn_while_they_sample_ahead_agree(pair, strategy):
    for first, second in zip(*pair("ahead_while_learning").results("ahead_while_learning", strategy), strict=True):
        assert 0 < max(first.logged("staleness")) <= 2
        assert_same(second, first, tolerance=0)


@pytest.mark.slow
@either_strategy
def test_a_signal_while_validation_finishes_the_rollouts_ahead_stops_and_saves_all_ranks(pair, strategy):
    for calls, last, alive in pair("signal_before_validation").results("signal_before_validation", strategy):
        assert ("prepare_evaluation" in calls, last, alive) == (True, "step-000001", 0)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@either_strategy
def test_each_rank_has_an_engine_that_samples_what_it_scores(pair, strategy):
    pytest.importorskip("vllm")
    for records in pair("colocated").results("colocated", strategy):
        assert max(gap for record in records for gap in record.logged("logprob_gap")) < 1e-4
