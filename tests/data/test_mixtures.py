"""Several sources in one run."""

from collections import Counter
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import LitRLError, LitRLWarning, RLDataModule
from lit_rl.advantages import GDPO
from lit_rl.data import DataSource
from lit_rl.data.order import Interleaving, Passes
from lit_rl.ranks import Ranks
from tests.support.parts import SUMS, WORDS, by_answer, mixture
from tests.support.runs import TOKENIZER, early_letters, fit, make_module, make_trainer, trace

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


def prompts(data, batches):
    loader = data.train_dataloader()
    endless = (batch for _ in range(batches) for batch in loader)
    return [(sample.source, sample.prompt) for batch in islice(endless, batches) for sample in batch.samples]


def sorted_prompts(data, batches):
    return sorted(prompts(data, batches), key=lambda pair: pair[0])


@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0.05, 5)), min_size=1, max_size=4), st.integers(0, 30_000))
def test_any_stretch_has_the_weights_shares_and_each_source_passes_over_its_rows(sources, first):
    passes = [Passes(f"s{place}", np.arange(size), lambda _: True, 0, True) for place, (size, _) in enumerate(sources)]
    stream, total = Interleaving(passes, [weight for _, weight in sources]), sum(weight for _, weight in sources)
    counts, opening = Counter(stream[first + place][0] for place in range(60)), [stream[place] for place in range(200)]
    for place, (size, weight) in enumerate(sources):
        assert abs(counts[f"s{place}"] - 60 * weight / total) <= 2.5
        rows = [draw.row for draw in opening if draw.source == f"s{place}"]
        assert all(sorted(rows[at : at + size]) == list(range(size)) for at in range(0, len(rows) - size + 1, size))


def test_each_source_has_its_own_prompts_rewards_and_metrics():
    run = trace(make_module(), mixture(), max_steps=2)
    for step, rollout in enumerate(run.rollouts):
        sums, words = ([e for e in rollout.episodes if e.sample.source == name] for name in ("sums", "words"))
        assert (len(sums), len(words)) == (8, 4)
        for episode in sums:
            answer = episode.sample.metadata["answer"]
            assert episode.prompt == f"h {SUMS[answer]['question']}"
            assert episode.total_reward == pytest.approx(3 * (answer + sum(episode.action_ids) / 100))
        assert [e.rewards for e in words] == [{"early_letters": early_letters([e.steps[0].action])[0]} for e in words]
        for name, episodes in {"sums/": sums, "words/": words, "": sums + words}.items():
            assert run.logged(f"{name}reward")[step] == pytest.approx(fmean(e.total_reward for e in episodes))
            assert run.logged(f"{name}completion_length")[step] == pytest.approx(
                fmean(len(e.action_ids) for e in episodes)
            )
    assert run.logged("sums/rewards/own") == run.logged("rewards/own")
    assert run.logged("kl")[1] == pytest.approx((2 * run.logged("sums/kl")[1] + run.logged("words/kl")[1]) / 3)


def test_no_source_always_sits_among_a_batchs_spares():
    data = RLDataModule({"a": DataSource(WORDS, weight=7), "b": WORDS}, batch_size=8, tokenizer=TOKENIZER)
    played = Counter(name for place, (name, _) in enumerate(prompts(data, 100)) if place % 8 < 4)
    assert played["b"] == pytest.approx(50, abs=15)


def test_files_are_read_wherever_they_are_named():
    Path("f.txt").write_text("a")
    for train in (
        {"train": ["f.txt"]},
        {"train": "f.txt"},
        {"x": {"train": ["f.txt"]}},
        {"text": ["f.txt"]},
        {2024: "f.txt"},
    ):
        assert [prompt for _, prompt in prompts(RLDataModule(train, batch_size=1, tokenizer=TOKENIZER), 1)] == ["a"]


def test_a_source_that_a_batch_lacks_logs_nothing_for_it():
    run = trace(make_module(), mixture(batch_size=1), max_steps=3)
    assert [metrics.get("train/words/episodes") for metrics in run.metrics] == [None, 4, None]


def test_named_sets_are_logged_apart_and_take_the_settings_of_their_training_source():
    def validate(val, **settings):
        make_trainer().validate(module := make_module(), mixture(val=val, **settings), verbose=False)
        return module.last_evaluation

    both = validate({"sums": SUMS[:2], "other": ["c", "cd", "cde"]}, val_batch_size=2)
    assert (both["val/sums/episodes"], both["val/other/episodes"], both["val/episodes"]) == (2, 3, 5)
    assert both["val/reward"] == pytest.approx((2 * both["val/sums/reward"] + 3 * both["val/other/reward"]) / 5)
    assert both["val/sums/reward"] == pytest.approx(3 * both["val/rewards/own"])
    assert validate({"sums": SUMS[:2]})["val/sums/reward"] == both["val/sums/reward"]
    assert validate(["c", "cd", "cde"])["val/reward"] == both["val/other/reward"]
    held_out = validate(None, val_split=1)
    assert (held_out["val/sums/episodes"], held_out["val/words/episodes"]) == (1, 1)


def test_a_resumed_mixture_is_the_unbroken_one():
    unbroken = fit(make_module(), mixture(), max_steps=4)
    fit(module := make_module(), mixture(), max_steps=2)
    module.trainer.save_checkpoint("two.ckpt")
    assert fit(make_module(), mixture(), max_steps=4, ckpt_path="two.ckpt").metrics == unbroken.metrics[2:]


def test_after_a_change_of_weights_no_source_skips_or_repeats():
    before, after = mixture(tokenizer=TOKENIZER), mixture(weight=0.25, batch_size=4, tokenizer=TOKENIZER)
    drawn = prompts(before, 2)
    after.load_state_dict(before.state_dict())
    drawn += prompts(after, 6)
    usual = prompts(mixture(weight=1, tokenizer=TOKENIZER), 20)
    for source in ("sums", "words"):
        own, expected = ([prompt for name, prompt in each if name == source] for each in (drawn, usual))
        assert own == expected[: len(own)]


def test_recorded_sources_mix():
    def row(prompt, reply):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        return {"messages": turns, "evaluation_result": {"score": len(reply)}}

    first, second = ([row(prompt, reply) for reply in ("a", "bb")] for prompt in ("c", "d"))
    mixed = trace(make_module(rewards=None), RLDataModule({"x": first, "y": second}, batch_size=2))
    joined = trace(make_module(rewards=None), RLDataModule(first + second, batch_size=2, shuffle=False))
    assert (
        sorted((e.sample.source, e.prompt[0]["content"]) for e in mixed.episodes) == [("x", "c")] * 2 + [("y", "d")] * 2
    )
    assert mixed.raw_gradients[0].allclose(joined.raw_gradients[0], atol=1e-6)
    with pytest.raises(LitRLError, match="mixes recorded episodes with prompts"):
        fit(make_module(), RLDataModule({"x": first, "y": WORDS}))


@pytest.mark.parametrize(
    "kind", [dict, lambda splits: DatasetDict({k: Dataset.from_dict({"prompt": v}) for k, v in splits.items()})]
)
def test_a_dict_of_splits_is_no_mixture(kind):
    splits = kind({"train": ["a"], "test": ["b"]})
    data = RLDataModule(splits, splits, splits, batch_size=2, tokenizer=TOKENIZER)
    assert prompts(data, 1) == [(None, "a")] * 2
    assert next(iter(data.test_dataloader())).prompts == ("b",)
    with pytest.raises(LitRLError, match="no split 'validation'"):
        data.val_dataloader()
    assert sorted_prompts(RLDataModule({"x": splits, "y": ["c"]}, batch_size=2, tokenizer=TOKENIZER), 1) == [
        ("x", "a"),
        ("y", "c"),
    ]


def test_a_source_with_a_splits_name_is_not_dropped_in_silence():
    with pytest.warns(LitRLWarning, match=r"dict of splits, so \['gsm8k'\] are left out"):
        RLDataModule(val={"dev": ["a"], "gsm8k": ["b"]})
    assert list(RLDataModule(val={"dev": {"data": ["a"]}, "gsm8k": ["b"]}).sources("val")) == ["dev", "gsm8k"]


def test_a_source_can_set_inherited_settings_aside():
    train = {"x": SUMS, "y": {"data": SUMS, "prompt_column": "question", "system_prompt": ""}}
    data = RLDataModule(
        train, prompt_template="h {question}", system_prompt="g", batch_size=2, shuffle=False, tokenizer=TOKENIZER
    )
    assert sorted_prompts(data, 1) == [
        ("x", [{"role": "system", "content": "g"}, {"role": "user", "content": "h a"}]),
        ("y", "a"),
    ]


@pytest.mark.parametrize(
    ("train", "settings", "message"),
    [
        ({"prompt": WORDS, "answer": WORDS}, {}, "looks like a dict of columns"),
        ({}, {}, "empty dict"),
        ({"x.weight": "2"}, {}, "only once a config has the source"),
        ({"a/b": WORDS}, {}, "can't be logged under"),
        ({"x": {"data": WORDS, "wieght": 2}}, {}, r"train\.x has the keys .*can have: data, weight"),
        ({"x": {"data": WORDS, "weight": 0}}, {}, "above 0"),
        ({"x": WORDS, "y": SUMS}, {}, "In the source 'y': .*no column 'prompt'"),
        ({"x": {"data": WORDS, "rewards": early_letters}, "y": WORDS}, {"rewards": None}, "reward to the source 'y'"),
        ({"x": {"data": WORDS, "rewards": by_answer}}, {}, "takes 'answer'"),
        (
            {"x": {"data": WORDS, "rewards": early_letters, "reward_weights": [2]}, "y": WORDS},
            {"advantage": GDPO()},
            "weigh a reward named 'early_letters' differently",
        ),
    ],
)
def test_a_mistake_is_named_before_weights_load(train, settings, message):
    with pytest.raises(LitRLError, match=message):
        fit(module := make_module(**settings), RLDataModule(train))
    assert not hasattr(module, "networks")


def test_a_column_named_sources_comes_first_in_the_sources_that_have_it():
    seen, train = [], {"x": [{"prompt": "a", "sources": "own"}], "y": ["b"]}
    rewards = [lambda sources: seen.extend(sources) or [0.0] * len(sources)]
    fit(make_module(rewards=rewards), RLDataModule(train, batch_size=2), max_steps=1)
    assert sorted(seen) == ["own"] * 4 + ["y"] * 4


def test_columns_do_not_travel_between_ranks(monkeypatch):
    sent, gather = [], Ranks.gather
    monkeypatch.setattr(Ranks, "gather", lambda self, item: sent.append(repr(item)) or gather(self, item))
    run = trace(make_module(), RLDataModule([{"prompt": "a", "page": "unused"}], batch_size=1))
    assert any("Episode" in item for item in sent)
    assert not any("unused" in item for item in sent)
    assert run.episodes[0].sample.metadata == {"page": "unused"}
