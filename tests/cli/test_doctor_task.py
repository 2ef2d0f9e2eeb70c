"""What `lit-rl doctor -c CONFIG` finds in a task's data and rewards, and the memory that its prompts take."""

import re
import sys
import threading
from pathlib import Path

import pytest
from transformers import Qwen3Config

from lit_rl import RLDataModule
from lit_rl.cli import main
from lit_rl.cli.doctor import answers, rewards, task
from lit_rl.data.prompts import MEASURED_ROWS, Prompts
from lit_rl.modules.sizing import Sizing
from lit_rl.rewards import Reward, exact_match, texts
from lit_rl.rewards.arguments import TrainerState
from tests.support.cli import write_config, write_rows
from tests.support.real_templates import WITH_CALLS, chat_for
from tests.support.runs import TOKENIZER, simple_module, trace
from tests.support.tiny import QWEN3, save_model

LAST_NUMBER = "lit_rl.rewards.last_number"
seen = []


def sums(numbers):
    return [{"prompt": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"} for n in numbers]


def judge(completions, answer):
    seen.extend(completions)
    return [float(text == right) for text, right in zip(completions, answer, strict=True)]


def lenient(completions, answer):
    return [float(text in right) for text, right in zip(completions, answer, strict=True)]


def any_number(completions, references):
    return [float(any(map(str.isdigit, text))) for text in completions]


def boxed(completions, answer):
    found = [re.findall(r"boxed\{(\d+)\}", texts.text_of(each)) for each in completions]
    return [float(given == right.split()[-1:]) for given, right in zip(found, answer, strict=True)]


def stale(completions, **columns):
    """Misses the rows whose answer is above 100."""
    return [float(a == b and int(b.split()[-1]) <= 100) for a, b in zip(completions, columns["answer"], strict=True)]


def first_letter(completions):
    return [float(text[0] == "A") for text in completions]


def brief(completions, **_):
    return [1 / (1 + len(text)) for text in completions]


def out_of_ten(completions, answer):
    return [2 + 8 * score for score in judge(completions, answer)]


def unscored(completions, answer):
    return [None] * len(completions)


def hung(completions):
    threading.Event().wait()


DOCTOR = ["doctor", "-c", "run.yaml", "--task_only"]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("reader"), max_position_embeddings=2048)


@pytest.fixture
def doctor(reader, capsys, monkeypatch, command_line):
    """Gives the output for a config, without the machine's trials, and checks that a fault ends it with an error."""
    monkeypatch.setitem(sys.modules, "mine", sys.modules[__name__])
    seen.clear()

    def run(reward=LAST_NUMBER, train=None, val=None, data=None, memory_gb=None, reward_rows=None, **model):
        write_rows("train.jsonl", train or sums(range(40)))
        write_rows("val.jsonl", val or [])
        files = {"train": "train.jsonl", "val": val and "val.jsonl"}
        reward = f"mine.{reward.__name__}" if callable(reward) else reward
        write_config({"policy": reader, "rewards": reward} | model, data=files | (data or {}))
        flags = {"memory_gb": memory_gb, "reward_rows": reward_rows}
        status = main([*DOCTOR, *(f"--{name}={x}" for name, x in flags.items() if x is not None)])
        output = "".join(capsys.readouterr())
        assert "Traceback" not in output
        assert status == ("FAULT" in output), output
        return output

    return run


def faults(output):
    return re.findall("FAULT (.*)", output)


def test_a_callback_that_would_refuse_the_run_is_a_fault(doctor, capsys):
    doctor()
    hints = [*DOCTOR, "--trainer.callbacks+=lit_rl.callbacks.Hints", "--trainer.callbacks.column"]
    assert main([*hints, "answer"]) == 0
    assert main([*hints, "answers"]) == 1
    (fault,) = faults(capsys.readouterr().out)
    assert "no column 'answers'" in fault


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_sound_task_has_no_fault_though_rows_share_answers(doctor, as_chat):
    rows = [{"prompt": f"What is {n} mod 3?", "answer": f"Divide {n}.\n#### {n % 3}"} for n in range(60)]
    output = doctor(train=rows, val=sums(range(5)), data={"as_chat": as_chat})
    assert not faults(output)
    assert "No faults.\n" in output
    assert ("set data.as_chat" in output) != as_chat
    assert output.count("ok    Every reference passes, and no empty or wrong answer does") == 2
    for line in ("on train: tried 60 of 60 rows", "on val: tried 5 of 5", "No prompt is repeated", "No prompt of val"):
        assert line in output
    assert sorted(path.name for path in Path().iterdir()) == ["run.yaml", "train.jsonl", "val.jsonl"]


@pytest.mark.parametrize(
    ("reward", "fault"),
    [
        (lenient, "An empty answer passes on 16 of 16 rows, such as train.jsonl, line .*, where '' gets 1"),
        (any_number, "A wrong answer passes on 16 of 16 rows"),
        (first_letter, "first_letter on train would stop the run.*completion ''.*IndexError"),
        (unscored, "It gives no score on 16 rows"),
    ],
)
def test_a_reward_that_would_teach_the_wrong_thing_is_a_fault(doctor, reward, fault):
    (found,) = faults(doctor(reward))
    assert re.match(fault, found)


def test_one_reference_that_fails_is_named_by_its_line(doctor):
    (found,) = faults(doctor(stale, train=sums([*range(9), 500, 9])))
    assert "doesn't pass on 1 of 11 rows, such as train.jsonl, line 10, where 'Add one.\\n#### 501' gets 0" in found


def test_a_row_that_a_built_in_reward_would_stop_at_is_found_among_many(doctor):
    (found,) = faults(doctor(train=[*sums(range(150)), {"prompt": "Who?", "answer": "\x1b[mNobody"}]))
    assert re.search(r"would stop the run.*sample 150.*x1b\[mNobody' holds no number", found)


@pytest.mark.parametrize(
    ("reward", "settings", "note"),
    [
        (boxed, {"data": {"as_chat": True}}, r"written as '\\\\boxed\{…\}'.*\n +ok +Every reference passes"),
        (brief, {}, "may judge something else. References average 0.*, empty answers 1 "),
        (out_of_ten, {}, "References average 10, empty answers 2 and wrong ones 2.*set pass_reward"),
        (out_of_ten, {"pass_reward": 5.0, "reward_weights": [0.5]}, "mark is 10\n +ok"),
        (out_of_ten, {"pass_reward": {"out_of_ten": 9.0}}, "mark is 9\n +ok"),
        (brief, {"train": [{"prompt": "Hi"}]}, "skip +No right answer.*passes on 1 of them, and nonsense on 0"),
        (lenient, {"reward_rows": 0}, "No faults. Some checks were skipped under: Rewards"),
        (lenient, {"reward_weights": [-1.0]}, "lenient is skipped, as its weight is not above 0"),
        ("lit_rl.rewards.missing_stop", {}, "missing_stop is skipped, as it judges a completion's form"),
        (
            {"class_path": "lit_rl.rewards.Reward", "init_args": {"function": "mine.lenient", "per_group": True}},
            {},
            "is skipped, as it compares completions",
        ),
        (lenient, {"environment": "lit_rl.envs.RunningTotal"}, "only a policy can play the environment"),
        (None, {"losses": ["lit_rl.losses.Supervised"]}, "train is skipped, as no reward function scores"),
        (LAST_NUMBER, {"data": {"train": None}}, "no training data(?s:.*)not tried(?s:.*)assumed to have 512"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_what_is_no_fault_gets_a_note(doctor, reward, settings, note):
    output = doctor(reward, **settings)
    assert re.search(note, output), output
    assert not faults(output)


@pytest.mark.slow
@pytest.mark.parametrize("template", WITH_CALLS)
def test_a_bare_reference_reaches_the_reward_through_any_template_also_one_that_opens_a_thought(template):
    rows = [{"prompt": "Capital?", "answer": "Paris"}]
    data = RLDataModule(rows, as_chat=True, tokenizer=chat_for(template).tokenizer)
    examiner = answers.Examiner(Reward(exact_match), 1, TrainerState(0, 1, 0))
    (row,) = examiner.try_rows(data.splits("train")[None], None, 1, 0)
    assert (row.right, row.empty.score, row.wrong.score) == (("Paris", 1), 0, 0)


def test_a_reward_model_is_never_loaded(doctor, reader):
    Qwen3Config(num_labels=1, architectures=["Qwen3ForSequenceClassification"]).save_pretrained("weightless")
    arguments = {"model": "weightless", "tokenizer": reader}
    output = doctor({"class_path": "lit_rl.rewards.Classifier", "init_args": arguments})
    assert "is skipped, as it is a model" in output
    assert not faults(output)


@pytest.mark.parametrize(("reward_rows", "completions"), [(None, 3 * 16 + 4), (40, 3 * 40 + 4), (0, 0)])
def test_a_function_that_may_be_paid_for_gets_few_completions(doctor, reward_rows, completions):
    assert not faults(doctor(judge, val=sums(range(50, 90)), reward_rows=reward_rows))
    assert len(seen) == completions


def test_no_call_begins_once_the_time_is_up_and_a_hung_one_is_broken_off(doctor, monkeypatch):
    monkeypatch.setattr(rewards, "SECONDS_A_REWARD", 0)
    assert "tried 4 of 40 rows" in doctor()
    monkeypatch.setattr(answers, "PATIENCE_SECONDS", 0.5)
    assert doctor(hung, val=sums([77])).count("is left untried, as a call had not ended") == 1


def test_each_source_is_judged_by_its_own_rewards(doctor):
    sources = {"good": "train.jsonl", "poor": {"data": "train.jsonl", "rewards": "mine.lenient"}}
    output = doctor(data={"train": sources})
    assert re.search("last_number on train.good.*\n +ok .*\n +lenient on train.poor.*\n +FAULT An empty", output)
    assert "40 prompts repeat one of another source" in output


def test_repeats_are_counted_and_only_different_answers_conflict(doctor, monkeypatch):
    reworded = {"prompt": " What is 1 + 1?", "answer": r"It is \boxed{2.0}"}
    rows = [*sums(range(9)), *sums([0, 0]), reworded]
    output = doctor(train=rows)
    assert "3 of 12 rows repeat" in output
    assert not faults(output)

    rows.append({"prompt": "What is 2 + 1?", "answer": "4"})
    (found,) = faults(doctor(train=rows, data={"val_split": 3}))
    assert re.match("1 of those have a conflicting reference: train.jsonl, line 3 .* line 13 has '4'", found)
    monkeypatch.setattr(task, "MOST_COMPARED", 1)
    assert "None of those has a conflicting reference, among the first 1 " in doctor(train=rows)


def test_validation_prompts_that_are_trained_on_are_a_fault(doctor):
    (found,) = faults(doctor(val=sums([70, 71, 3, 4, 4])))
    assert found.startswith("2 of the 4 prompts of val are also in train, such as val.jsonl, line 3.")


def test_data_that_a_run_would_refuse_is_one_fault(doctor):
    output = doctor(val=[{"question": "?"}])
    assert len(faults(output)) == 1
    assert "They were not tried, as the data was not read" in output


def test_a_model_that_fits_with_short_prompts_does_not_with_long_ones(doctor, reader):
    Qwen3Config(**QWEN3["0.6B"] | {"max_position_embeddings": 10**6}).save_pretrained("large")
    settings = {"policy": "large", "tokenizer": reader, "memory_gb": 24, "activation_checkpointing": False}
    assert "ok    It fits" in doctor(**settings)
    output = doctor(train=[*sums(range(9)), {"prompt": "word " * 7000, "answer": "1"}], **settings)
    assert re.search(r"up to 36,02\d tokens, as the longest prompt has 35,00\d:", output)
    assert faults(output)[0].startswith("It does not fit")


@pytest.mark.parametrize(
    ("settings", "most"),
    [({}, 90), ({"max_prompt_tokens": 50, "overlong": "cut_left"}, 50), ({"max_prompt_tokens": 50}, 30)],
)
@pytest.mark.filterwarnings("ignore:.*dropped")
def test_a_run_is_sized_for_the_longest_prompt_that_it_plays(settings, most):
    data = RLDataModule(["a" * n for n in (3, 90, 30)], batch_size=3, **{"overlong": "drop"} | settings)
    run = trace(simple_module(), data)
    longest = max(len(episode.prompt_ids) for episode in run.episodes)
    assert longest == pytest.approx(most, abs=1)
    assert Sizing(run.module.settings, run.module.origins, data, run.trainer, 0).longest == longest + 6


def test_few_prompts_are_tokenised_to_find_the_longest(monkeypatch):
    data = RLDataModule(["ab"] * 3000 + ["abc"] + ["ab"] * 3000, tokenizer=TOKENIZER)
    data.setup()
    asked = []
    monkeypatch.setattr(Prompts, "input", lambda self, row, usual=Prompts.input: asked.append(row) or usual(self, row))
    assert data.longest_prompt() == len(TOKENIZER("abc").input_ids)
    assert len(asked) <= MEASURED_ROWS
