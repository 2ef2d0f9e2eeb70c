import json
from datetime import date
from math import nan

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_rl import LitRLError, Sample, StopReason
from lit_rl.callbacks import EpisodeLog
from lit_rl.callbacks.episodes import episode_record, informative
from lit_rl.runs import journal
from tests.support.replay import make_episode, make_report, make_step, replay


def saved(folder):
    return list(journal.read(folder / "episodes.jsonl"))


def test_each_number_lands_on_its_token_and_turn(tmp_path):
    steps = (make_step("ab", reward=0.25), make_step("c", 1, observation="Again", observation_ids=(7, 8)))
    episodes = [make_episode(score=1.0, steps=steps), make_episode("defg", score=None)]
    report = make_report(
        episodes,
        old_logprobs=torch.tensor([[-1.0, -2.0, -3.0, nan], [nan] * 4]),
        ref_logprobs=torch.tensor([[-1.5, -1.0, -3.0, nan], [nan] * 4]),
        advantages=torch.tensor([[1.0, 2.0, -4.0, nan], [7.0] * 4]),
        entropy_threshold=1.0,
    )
    replay([report], EpisodeLog(), default_root_dir=tmp_path)

    scored, unscored = saved(tmp_path)
    first, second = scored["turns"]
    assert (scored["version"], scored["step"], scored["reward"], scored["entropy_threshold"]) == (1, 1, 1.25, 1.0)
    assert first["tokens"] == {
        "id": list(steps[0].action_ids),
        "text": ["a", "b"],
        "entropy": [0.5, 1.0],
        "above_threshold": [False, True],
        "kl": [0.5, -1.0],
        "reward": [0.0, 0.25],
        "advantage": [1.0, 2.0],
    }
    assert (first["observation"], first["reward"], first["advantage"]) == (None, 0.25, 1.5)
    assert (second["observation"], second["reward"]) == ("Again", None)
    assert (second["tokens"]["reward"], second["tokens"]["advantage"]) == ([1.0], [-4.0])
    assert unscored["reward"] is None
    assert set(unscored["turns"][0]["tokens"]) == {"id", "text", "entropy", "reward"}


def test_the_first_and_last_steps_are_always_saved(tmp_path):
    replay([make_report([make_episode()])] * 8, EpisodeLog(every_n_steps=3), default_root_dir=tmp_path)
    assert [record["step"] for record in saved(tmp_path)] == [1, 3, 6, 8]


def test_a_resumed_run_holds_each_step_once(tmp_path):
    reports = [make_report([make_episode(score=float(step))]) for step in range(4)]
    replay(reports[:2], EpisodeLog(1), default_root_dir=tmp_path).save_checkpoint(tmp_path / "two.ckpt")
    replay(reports, EpisodeLog(1), default_root_dir=tmp_path)
    unbroken = (tmp_path / "episodes.jsonl").read_text()
    (tmp_path / "episodes.jsonl").write_text(unbroken[:-20])

    replay(reports, EpisodeLog(1), default_root_dir=tmp_path, ckpt_path=tmp_path / "two.ckpt")
    assert (tmp_path / "episodes.jsonl").read_text() == unbroken
    assert [record["step"] for record in saved(tmp_path)] == [1, 2, 3, 4]


def test_a_new_run_in_the_same_folder_keeps_the_earlier_ones_episodes(tmp_path):
    for score in (1.0, 2.0, 3.0):
        replay([make_report([make_episode(score=score)])], EpisodeLog(), default_root_dir=tmp_path)
    kept = {path.stem: [each["reward"] for each in journal.read(path)] for path in tmp_path.glob("*.jsonl")}
    assert kept == {"episodes-1": [1.0], "episodes-2": [2.0], "episodes": [3.0]}


@pytest.mark.parametrize(("count", "indices"), [(1, [4, 5]), (3, [4, 5, 2, 3]), (None, [4, 5, 2, 3, 0, 1])])
def test_whole_groups_are_chosen_by_their_spread(count, indices):
    scores = [None, None, 1.0, 1.0, 0.0, 0.5]
    assert informative([make_episode(score=x, group=i // 2) for i, x in enumerate(scores)], count) == indices


def crash(error="ValueError: no", group=1):
    return make_episode(score=None, group=group, stop_reason=StopReason.ENVIRONMENT_ERROR, error=error)


def test_each_kind_of_failure_is_saved_at_once_and_a_common_one_then_less_often(tmp_path):
    usual = [make_episode(score=0.0), make_episode(score=1.0), *[crash()] * 5]
    reports = [make_report(usual)] * 40
    reports[26] = make_report(
        [*usual, crash("KeyError: 1"), make_episode(group=1, reward_failures={"a": "returned nan"})]
    )
    replay(reports, EpisodeLog(every_n_steps=15, episodes=2), default_root_dir=tmp_path)

    failed = [
        (each["step"], each["error"] or each["reward_failures"]) for each in saved(tmp_path) if "failed_in" in each
    ]
    common = [(step, "ValueError: no") for step in [*range(1, 11), 25, 40] for _ in range(2)]
    assert failed == [*common[:-2], (27, "KeyError: 1"), (27, {"a": "returned nan"}), *common[-2:]]
    assert [each["step"] for each in saved(tmp_path) if "failed_in" not in each] == [1, 1, 15, 15, 30, 30, 40, 40]


def test_a_resumed_run_saves_the_same_failures(tmp_path):
    reports = [make_report([make_episode(), crash(), crash()])] * 24
    replay(reports[:12], EpisodeLog(4, 1), default_root_dir=tmp_path).save_checkpoint(tmp_path / "half.ckpt")
    replay(reports, EpisodeLog(4, 1), default_root_dir=tmp_path, ckpt_path=tmp_path / "half.ckpt")
    resumed = saved(tmp_path)
    replay(reports, EpisodeLog(4, 1), default_root_dir=tmp_path)
    assert resumed == saved(tmp_path)


def test_a_run_that_stops_early_saves_its_last_group_with_no_episode_twice(tmp_path):
    stop = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: setattr(trainer, "should_stop", trainer.global_step == 2)
    )
    replay([make_report([make_episode(), crash(group=0)])] * 5, EpisodeLog(), stop, default_root_dir=tmp_path)
    found = [(each["step"], each["reward"], each.get("failed_in")) for each in saved(tmp_path)]
    assert found == [(1, 0, None), (1, None, None), (2, None, "train"), (2, 0, None)]


def test_a_record_is_strict_json_whatever_the_row_holds():
    metadata = {"day": date(2020, 1, 2), "array": np.array([1.0, nan]), "nested": {1: (np.int64(2), True)}}
    failed = make_episode(score=None, steps=(), stop_reason=StopReason.ENVIRONMENT_ERROR, error="Traceback")
    records = [episode_record(make_episode(sample=Sample("x", "Go", metadata=metadata))), episode_record(failed)]
    assert json.loads(json.dumps(records, allow_nan=False)) == records
    assert records[0]["metadata"] == {"day": "2020-01-02", "array": [1.0, None], "nested": {"1": [2, True]}}
    assert (records[0]["id"], records[0]["completion"]) == ("x", "ab")
    assert (records[1]["stop_reason"], records[1]["turns"]) == ("environment_error", [])


@pytest.mark.parametrize("name", ["every_n_steps", "episodes"])
def test_zero_is_refused(name):
    with pytest.raises(LitRLError, match=name):
        EpisodeLog(**{name: 0})
