"""`Curriculum` and `Hints`: their rules on scripted results, and their promises in real runs."""

import json
from collections import Counter
from statistics import fmean

import pytest
import torch
from lightning import Callback
from torch.utils.data import DataLoader

from lit_rl import PPO, Episode, LitRLError, LitRLWarning, RLDataModule, Sample, Sampling
from lit_rl.callbacks import Curriculum, Hints
from lit_rl.checkpoints import find_last_checkpoint
from lit_rl.data import DataSource
from lit_rl.envs import Agent, StepResult
from lit_rl.losses import Supervised
from tests.support.naive import naive_scores
from tests.support.runs import TOKENIZER, assert_same, fit, make_module, make_trainer, tiny, trace
from tests.support.templates import OPENS_A_THOUGHT, user
from tests.support.tiny import make_model, make_tokenizer

SOLUTION = "abcdefgh"


def rows_of(count, **columns):
    """Prompts that differ, since equal ones share their evidence."""
    words = ("".join("abcdefgh"[int(digit)] for digit in f"{row:o}") for row in range(count))
    return [
        {"prompt": word, "level": row % 4, "solution": SOLUTION} | {k: v(row) for k, v in columns.items()}
        for row, word in enumerate(words)
    ]


def order_with(*callbacks, train, batch_size=10, val_split=0, **settings):
    """The order that a Trainer with these callbacks would use. No model loads."""
    data = RLDataModule(train, batch_size=batch_size, val_split=val_split)
    module, trainer = make_module(**settings), make_trainer(*callbacks)
    trainer.strategy.connect(module)
    trainer.datamodule, data.trainer = data, trainer
    for callback in callbacks:
        callback.setup(trainer, module, "fit")
    return data.train_dataloader().order


def simulate(order, rewards_of, steps):
    """Play steps in which a draw's group gets `rewards_of(draw)`. Return each step's draws and logged numbers."""
    record = []
    for step in steps:
        draws = order.next(step)
        episodes = [
            Episode(Sample(draw.row, ""), place, "", (), score=reward)
            for place, draw in enumerate(draws)
            for reward in rewards_of(draw)
        ]
        record.append((draws, order.observe(step, episodes)))
    return record


def share(record, condition):
    return fmean(condition(draw) for draws, _ in record for draw in draws)


def only(teaches, scale=1.0):
    return lambda draw: [0.0, scale * teaches(draw)]


@pytest.mark.parametrize("scale", [1.0, -1e-4, 1e6])
def test_prompts_that_teach_come_more_often_at_any_scale_of_reward(scale):
    record = simulate(order_with(Curriculum(), train=rows_of(100)), only(lambda d: d.row < 20, scale), range(60))
    assert share(record[30:], lambda draw: draw.row < 20) > 0.55
    assert all(len({draw.row for draw in draws}) == 10 for draws, _ in record)
    assert record[-1][1]["curriculum/seen"] > 0.9


def test_a_hopeless_prompt_can_wake_and_none_goes_unseen():
    order = order_with(Curriculum(), train=rows_of(60))
    before = simulate(order, only(lambda draw: draw.row < 20), range(150))
    assert {draw.row for draws, _ in before[50:] for draw in draws} > set(range(20))
    assert len({draw.row for draws, _ in before[30:] for draw in draws}) >= 57
    after = simulate(order, only(lambda draw: draw.row >= 40), range(150, 190))
    assert share(after[-10:], lambda draw: draw.row >= 40) > 0.55


def test_a_column_helps_in_the_first_pass():
    def useful(callback):
        record = simulate(order_with(callback, train=rows_of(4000)), only(lambda d: d.row % 4 == 1), range(15))
        return share(record[5:], lambda draw: draw.row % 4 == 1)

    assert useful(Curriculum()) < 0.4 < 0.8 < useful(Curriculum(by="level"))


def test_sources_keep_their_weights():
    train = {"easy": DataSource(rows_of(50), weight=4), "useful": DataSource(rows_of(50, prompt=lambda r: f"h{r}"))}
    record = simulate(order_with(Curriculum(), train=train), only(lambda d: d.source == "useful"), range(20))
    assert all(Counter(draw.source for draw in draws) == {"easy": 8, "useful": 2} for draws, _ in record)


def test_the_comparable_reward_is_that_of_plain_draws():
    def rewards_of(draw):
        return [1.0, 1.0] if draw.row % 4 == 0 or draw.hint else [0.0, 1.0] if draw.row % 4 == 1 else [0.0] * 8

    record = simulate(
        order_with(Curriculum(), Hints("solution"), train=rows_of(200), batch_size=40), rewards_of, range(200)
    )
    assert fmean(logged["comparable_reward"] for _, logged in record[10:]) == pytest.approx(0.375, abs=0.04)
    assert fmean(fmean(rewards_of(draw)) for draws, _ in record[10:] for draw in draws) > 0.47


@pytest.fixture
def survey(tmp_path):
    """The first 20 of 100 prompts teach."""
    data = RLDataModule(val=rows_of(100), val_batch_size=100, tokenizer=TOKENIZER)
    lines = [
        json.dumps({"version": 1, "fingerprint": f"{sample.fingerprint:x}", "rewards": [0, int(sample.id < 20)]})
        for sample in next(iter(data.val_dataloader())).samples
    ]
    (tmp_path / "survey.jsonl").write_text("\n".join(lines))
    return tmp_path / "survey.jsonl"


@pytest.mark.parametrize("first", [0, 1000])
def test_a_survey_is_the_first_evidence_at_whatever_step_the_callback_is_added(survey, first):
    order = order_with(Curriculum(start=survey), train=rows_of(100))
    assert fmean(draw.row < 20 for step in range(first, first + 5) for draw in order.next(step)) > 0.55
    with pytest.raises(LitRLError, match="none of the training prompts"):
        order_with(Curriculum(start=survey), train=rows_of(9, prompt=lambda row: f"x{row}"))


def test_a_resumed_run_does_not_count_its_survey_again(survey):
    whole, resumed = (order_with(Curriculum(start=survey), train=rows_of(100)) for _ in range(2))
    simulate(whole, only(lambda draw: draw.row >= 80), range(9))
    resumed.load_state_dict({"step": 9} | whole.state_dict(9))
    assert resumed.next(9) == whole.next(9)


@pytest.mark.filterwarnings("ignore:No episode has passed")
def test_what_is_held_out_is_neither_drawn_nor_counted():
    order = order_with(Curriculum(), Hints("solution"), train=rows_of(20), val_split=10)
    record = simulate(order, lambda draw: [0.0] * 8, range(12))
    assert len({draw.row for draws, _ in record for draw in draws}) == 10
    assert (record[-1][1]["curriculum/seen"], record[-1][1]["hints/prompts"]) == (1, 1)


def test_evidence_follows_its_prompt_when_the_data_changes():
    first = order_with(Curriculum(), train=rows_of(100))
    simulate(first, only(lambda draw: draw.row < 20), range(40))
    first.next(40)
    second = order_with(Curriculum(), train=rows_of(110)[::-1])
    second.load_state_dict({"step": 40} | first.state_dict(40))
    assert fmean(draw.row >= 90 for step in range(40, 45) for draw in second.next(step)) > 0.45


def test_a_hint_grows_until_the_prompt_sometimes_passes_and_is_withdrawn_as_it_learns():
    order, needed = order_with(Hints("solution"), train=rows_of(1), batch_size=1), 5

    def rewards_of(draw):
        passes = 0 if len(draw.hint) < needed else 2 if len(draw.hint) == needed else 8
        return [1.0] * passes + [0.0] * (8 - passes)

    def hints(steps):
        return [TOKENIZER.decode(draws[0].hint) for draws, _ in simulate(order, rewards_of, steps)]

    first = hints(range(30))
    assert [*dict.fromkeys(first)] == ["", "ab", "abcd", "abcdef", "abcde"]
    assert Counter(first[10:]).most_common(1)[0][0] == "abcde"
    needed = 0
    assert set(hints(range(30, 45))[5:]) == {""}


def test_a_few_failures_are_not_always_and_a_row_without_a_solution_gets_no_hint():
    order = order_with(Hints("solution"), train=rows_of(2, solution=lambda row: SOLUTION * row), batch_size=2)
    with pytest.warns(LitRLWarning, match="No episode has passed"):
        record = simulate(order, lambda draw: [0.0, 0.5], range(40))
    assert share(record[:4], lambda draw: bool(draw.hint)) == 0
    assert {draw.row for draws, _ in record for draw in draws if draw.hint} == {1}
    assert max(len(draw.hint) for draws, _ in record for draw in draws) == len(SOLUTION) - 1


def test_a_failure_counts_against_no_prompt_whose_hint_will_grow():
    order = order_with(Curriculum(), Hints("solution"), train=rows_of(40))
    record = simulate(
        order, lambda draw: [draw.row < 20 or (member and len(draw.hint) > 4) for member in range(8)], range(25)
    )
    assert share(record[15:], lambda draw: len(draw.hint) > 3) > 0.7


def test_nor_does_it_where_a_hint_needs_several_groups_to_grow():
    order = order_with(Curriculum(), Hints("solution"), train=rows_of(10))
    assert simulate(order, lambda draw: [0.0, 0.0], range(1))[0][1]["curriculum/seen"] == 0


def longest_hints(solutions, **settings):
    """The hints that these solutions give to prompts that always fail, and the share of prompts said to have one."""
    order = order_with(Hints("solution"), train=rows_of(len(solutions), solution=solutions.__getitem__), **settings)
    record = simulate(order, lambda draw: [0.0] * 8, range(9))
    draws = sorted((draw for draws, _ in record for draw in draws), key=lambda draw: len(draw.hint))
    hints = {draw.row: TOKENIZER.decode(draw.hint) for draw in draws}
    return [hints[row] for row in range(len(solutions))], record[-1][1]["hints/prompts"]


@pytest.mark.filterwarnings("ignore:No episode has passed")
def test_an_empty_cell_or_a_single_token_gives_no_hint():
    assert longest_hints([float("nan"), "  ", "a", "ab"]) == (["", "", "", "a"], 0.25)


@pytest.mark.filterwarnings("ignore:No episode has passed")
def test_a_hint_holds_no_part_of_a_stop_string_which_the_sampler_would_then_miss():
    assert longest_hints(["abcdhh", "abchhdefg"], sampling=Sampling(stop="hh"))[0] == ["abc", "ab"]


@pytest.mark.parametrize("opener", ["", "<think>\n"])
def test_a_hint_begins_inside_a_thought_that_the_template_opens(opener):
    tokenizer = make_tokenizer(chat_template=OPENS_A_THOUGHT)
    rows = [{"prompt": [user("h")], "solution": opener + "abc</think>d"}]
    order = order_with(Hints("solution"), train=rows, policy=make_model(tokenizer=tokenizer), tokenizer=tokenizer)
    draws, _ = simulate(order, lambda draw: [0.0] * 8, range(2))[-1]
    assert {tokenizer.decode(draw.hint) for draw in draws} - {""} == {"abc"}


def test_messages_in_a_csv_cell_are_not_taken_for_a_solution(tmp_path):
    (tmp_path / "a.csv").write_text("""prompt,solution\na,"[{'role': 'assistant', 'content': 'b'}]"\n""")
    with pytest.raises(LitRLError, match="Hints needs text"):
        order_with(Hints("solution"), train=str(tmp_path / "a.csv"))


def test_a_prompt_that_pass_reward_does_not_judge_gets_no_hint():
    order = order_with(Hints("solution"), train=rows_of(10), pass_reward={"of_another_source": 1})
    assert share(simulate(order, lambda draw: [1.0] * 8, range(3)), lambda draw: bool(draw.hint)) == 0


def near_misses(completions):
    return [text.count("a") / 10 for text in completions]


def hinted_run(*callbacks, module=None, rows=3, run=fit, **settings):
    module = module or make_module(rewards=near_misses, group_size=8)
    data = RLDataModule(rows_of(rows), val=rows_of(2), batch_size=2)
    return run(module, data, Hints("solution"), *callbacks, **{"max_steps": 4} | settings)


def test_a_hint_is_read_and_rewarded_but_gets_no_loss_and_uses_up_the_turn():
    seen = []

    def reward(completions, completion_ids):
        assert completions == TOKENIZER.batch_decode(completion_ids, skip_special_tokens=True)
        seen.extend(completions)
        return near_misses(completions)

    module = make_module(rewards=reward, group_size=8, lr=0.0)
    with pytest.warns(LitRLWarning, match="solution has 8 tokens, and its turn was cut off at 5"):
        run = hinted_run(module=module, rows=2, val_check_interval=4, run=trace)
    rollout, temperature = run.rollouts[-1], run.module.sampling.temperature
    hinted = [episode for episode in rollout.episodes if episode.hint_ids]
    assert {len(episode.hint_ids) for episode in hinted} == {4}  # Of 6, as max_new_tokens is 5.
    assert all(episode.steps[0].action.startswith("abcd") and episode.steps[0].action in seen for episode in hinted)
    assert all(episode.action_length == 1 for episode in hinted)
    assert len({(episode.group, episode.hint_ids) for episode in rollout.episodes}) == 2
    with torch.no_grad():
        expected = torch.cat([naive_scores(run.start[0], episode, temperature)[0] for episode in rollout.episodes])
    torch.testing.assert_close(rollout.sampler_logprobs[rollout.mask], expected, atol=1e-4, rtol=0)
    assert len(run.validated) == 2
    assert not any(text.startswith("ab") for text in seen[-2:])
    assert run.logged("hints/prompts")[-1] == 1


def test_an_environment_gets_the_whole_first_turn_and_later_turns_have_no_hint():
    turns = []

    class TwoTurns:
        def reset(self, row, seed):
            self.texts = []
            return "h " + row["prompt"]

        def step(self, text):
            self.texts.append(text)
            turns.append(self.texts)
            return StepResult(" g ", 0.0, done=len(self.texts) == 2)

    run = hinted_run(module=make_module(PPO, rewards=None, environment=TwoTurns, group_size=8), rows=2, max_steps=2)
    hinted = [episode for episode in run.episodes if episode.hint_ids]
    assert hinted
    for episode in hinted:
        assert TOKENIZER.decode(episode.prompt_ids) == f"h {episode.sample.prompt}ab"
        assert [step.action for step in episode.steps] in turns
        assert episode.steps[0].action.startswith("ab")
        assert episode.steps[1].action == TOKENIZER.decode(episode.steps[1].action_ids, skip_special_tokens=True)


class StopAt(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 3


@pytest.mark.parametrize("staleness", [0, 1])
def test_a_resumed_run_is_the_unbroken_run(tmp_path, staleness):
    def run(*callbacks, **settings):
        module = make_module(rewards=near_misses, group_size=8, max_staleness=staleness, spare_prompts=1)
        return hinted_run(Curriculum(by="level"), *callbacks, module=module, rows=5, max_steps=7, **settings)

    whole, saving = run(), {"default_root_dir": tmp_path, "enable_checkpointing": True}
    first = run(StopAt(), **saving)
    second = run(ckpt_path=find_last_checkpoint(tmp_path), **saving)
    assert any(episode.hint_ids for episode in second.episodes)
    if staleness:  # The rollout that was under way is sampled again, for the same prompt and with the same hint.
        assert second.rollouts[0].episodes[0].prompt_ids == whole.rollouts[3].episodes[0].prompt_ids
    else:
        assert (first.samples + second.samples, first.metrics + second.metrics) == (whole.samples, whole.metrics)


def test_neither_micro_batches_nor_reloading_the_loader_changes_the_run():
    def run(micro_batch_tokens, **settings):
        module = make_module(rewards=near_misses, group_size=8, micro_batch_tokens=micro_batch_tokens)
        return hinted_run(Curriculum(), module=module, max_steps=5, **settings)

    assert_same(run(16, reload_dataloaders_every_n_epochs=1), run(None))


@pytest.mark.slow
def test_a_prompt_that_plain_grpo_never_solves_is_learned_through_hints_and_then_solved_without():
    def exact(completions, solution):
        return [float(text == wanted) for text, wanted in zip(completions, solution, strict=True)]

    def run(*callbacks):
        module = make_module(rewards=exact, group_size=32, kl_coef=0, lr=2e-3, sampling=Sampling(6))
        rows = [{"prompt": "h", "solution": "cafeb"}]
        return fit(
            module, RLDataModule(rows, val=rows, batch_size=2), *callbacks, max_steps=110, val_check_interval=110
        )

    plain, helped = run(), run(Hints("solution"))
    assert max(plain.logged("reward")) == plain.evaluations[-1]["val/reward"] == 0
    assert helped.evaluations[-1]["val/reward"] == 1
    assert helped.logged("hints/prompts")[-1] == 0 < max(helped.logged("hints/prompts"))


@pytest.mark.parametrize(
    ("callback", "settings", "match"),
    [
        (Curriculum(), {"algorithm": PPO, "group_size": 1}, "group of 1"),
        (Curriculum(by="levels"), {}, "no column 'levels'.*Did you mean 'level'"),
        (Curriculum(), {"losses": [Supervised()]}, "on demonstrations"),
        (Hints("solutions"), {}, "no column 'solutions'"),
        (Hints("steps"), {}, "row 1: Hints needs text"),
        (Hints("solution"), {"rewards": [near_misses, near_misses]}, "Set pass_reward"),
        (Hints("solution"), {"environment": Agent(lambda row, url, key: 0)}, "an Agent decides"),
        (Hints("solution"), {"policy": lambda: tiny("t5")}, "encoder-decoder"),
    ],
)
def test_what_has_no_meaning_is_refused(callback, settings, match):
    settings = settings | ({"policy": settings["policy"]()} if "policy" in settings else {})
    rows = rows_of(4, steps=lambda row: ["a"], completion=lambda row: "b")
    module = make_module(**settings)
    with pytest.raises(LitRLError, match=match):
        fit(module, RLDataModule(rows, batch_size=2), callback)
    assert not hasattr(module, "networks")  # No weights have loaded.


def test_a_loader_of_the_users_is_refused():
    with pytest.raises(LitRLError, match="acts on an RLDataModule"):
        make_trainer(Curriculum()).fit(make_module(), DataLoader([{"prompt": "a"}]))
