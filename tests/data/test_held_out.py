"""Validation is of prompts that were never trained on, or else the run says otherwise."""

import io
import logging
import warnings
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import GRPO, LitRLError, LitRLWarning, RLDataModule
from lit_rl.data.fingerprints import Fingerprints
from tests.data.parts import TOKENIZER, Reader, alone, fit, ids
from tests.released import runs as released
from tests.support.runs import make_trainer
from tests.support.templates import user

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

FORTY = [f"prompt {number}" for number in range(40)]


def prompts(loader):
    loaders = loader.values() if isinstance(loader, dict) else [loader]
    return [sample.prompt for each in loaders for batch in each for sample in batch.samples]


def saved(data):
    file = io.BytesIO()
    torch.save(data.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def resumed(state, rows, **options):
    data = alone(rows, **options)
    data.load_state_dict(state)
    return data


def after(steps, rows, **options):
    """The state after so many rows, those rows' prompts, and the held-out ones."""
    data = alone(rows, **options)
    trained = prompts(islice(data.train_dataloader(), steps))
    return saved(data), trained, prompts(data.val_dataloader())


@pytest.mark.parametrize("val_split", [10, 0.25])
def test_a_prompt_that_is_present_several_times_is_on_one_side(val_split, caplog):
    forms = (lambda text: text, lambda text: f" {text}\n", lambda text: [user(text)])
    rows = [{"prompt": form(text), "id": f"{text}/{copy}"} for copy, form in enumerate(forms) for text in FORTY]
    with caplog.at_level(logging.INFO):
        data = alone(rows, val_split=val_split)
    train, val = (
        [id.partition("/")[0] for id in ids(each)] for each in (data.train_dataloader(), data.val_dataloader())
    )
    assert len(val) == 10
    assert sorted(train) == sorted(3 * list(set(FORTY) - set(val)))
    assert "10 of 40 prompts are held out for validation. Another 20 of its rows repeat" in caplog.text


def test_the_split_follows_from_content_alone():
    def held_out(rows, **options):
        return set(ids(alone(rows, val_split=10, **options).val_dataloader()))

    rows = [{"prompt": text, "id": text} for text in FORTY]
    expected = held_out(rows)
    assert held_out(rows[::-1]) == held_out(rows, system_prompt="Be brief.") == expected
    assert held_out(rows, prompt_template="Solve: {prompt}") == expected
    assert len(held_out([{"prompt": "new", "id": "new"}, *rows]) - expected) <= 1


def test_fingerprints_never_change():
    prints = Fingerprints(2)
    prints.add(0, {"b": set("zyxw"), "absent": None}, ["é"])
    prints.add(1, {"c": {(1, 2): b"3"}}, [])
    assert prints.of([0]).tolist() == [
        -7390137914642756040,
        8590192098007847808,
    ]  # stored checkpoints hold these numbers
    assert prints.prompts[1] == prints.rows[1] != 0


@pytest.mark.parametrize("prompt", [{}, {"prompt": "Play the game."}])
def test_where_an_environment_makes_the_prompt_whole_rows_are_split(prompt):
    module = Reader(has_environment=True)
    fit(module, RLDataModule([{"seed": seed, **prompt} for seed in range(10)] * 3, val_split=4, batch_size=18), 1)
    train, val = ([row["seed"] for row in batch.metadata] for (batch,) in (module.trained, module.validated))
    assert len(val) == 4
    assert sorted(train) == sorted(3 * list(set(range(10)) - set(val)))


def test_so_are_rows_that_share_a_few_instructions_but_not_copies_of_a_few_prompts():
    def sides(column, val_split):
        rows = [{"prompt": f"Play game {place % 3}.", column: place} for place in range(30)]
        fit(module := Reader(has_environment=True), RLDataModule(rows, val_split=val_split, batch_size=30), 1)
        return [{row[column] for row in batch.metadata} for (batch,) in (module.trained, module.validated)]

    train, val = sides("level", 6)
    assert (len(val), train) == (6, set(range(30)) - val)
    train, (val,) = sides("id", 1)
    assert train == {place for place in range(30) if place % 3 != val % 3}


def test_an_environments_rows_with_prompts_of_their_own_are_split_by_those():
    module = Reader(has_environment=True)
    rows = [{"prompt": text, "id": place} for place, text in enumerate(FORTY * 3)]
    fit(module, RLDataModule(rows, val_split=10, batch_size=90), 1)
    assert len(set(prompts(module.trained)) ^ set(prompts(module.validated))) == 40


def test_no_source_trains_on_what_another_holds_out():
    data = alone({"few": FORTY[:10], "all": FORTY}, val_split=5, batch_size=100)
    train, val = (set(prompts(each)) for each in (data.train_dataloader(), data.val_dataloader()))
    assert (len(val) > 5, train) == (True, set(FORTY) - val)
    with pytest.raises(LitRLError, match=r"would hold out 2 prompts.*has only 2"):
        alone(["a", "b"] * 50, val_split=2)


def test_a_run_says_how_many_of_vals_prompts_are_in_train(caplog):
    with pytest.warns(LitRLWarning, match="2 of its 3 prompts are also in train") as caught:
        fit(Reader(), RLDataModule({"a": FORTY[:5], "b": FORTY[5:]}, [FORTY[0], FORTY[9], FORTY[9], "new"]), 1)
    assert sum(each.category is LitRLWarning for each in caught) == 1
    with caplog.at_level(logging.INFO):
        alone(FORTY, val=["new"]).setup("fit")
    assert "0 of its 1 prompts are also in train" in caplog.text


def test_rows_that_move_from_train_to_val_are_counted():
    state, _, _ = after(3, FORTY, val=["new"])
    with pytest.warns(LitRLWarning, match="3 of its 10 prompts are also in train"):
        resumed(state, FORTY[10:], val=FORTY[:10]).train_dataloader()


@pytest.mark.parametrize(
    ("rows", "change"),
    [
        (["new", *FORTY], "train had 40 rows, and has 41"),
        (FORTY[1:], "train had 40 rows, and has 39"),
        (["edited", *FORTY[1:]], "train has edited or reordered rows"),
        ({"named": FORTY}, "train is gone; train.named is new"),
    ],
)
def test_a_resumed_run_keeps_its_validation_set_and_reports_changed_data(rows, change, tmp_path):
    before, later = Reader(), Reader()
    fit(before, RLDataModule(FORTY, val_split=0.25, batch_size=30), 1).save_checkpoint(tmp_path / "a.ckpt")
    with pytest.warns(LitRLWarning, match=f"The train data has changed since the checkpoint: {change}"):
        fit(later, RLDataModule(rows, val_split=0.25, batch_size=31), 2, tmp_path / "a.ckpt")
    assert FORTY[0] not in prompts(before.validated)
    assert prompts(later.validated) == prompts(before.validated)
    assert not set(prompts(later.validated)) & set(prompts(before.trained + later.trained))


def test_a_resume_is_quiet_unless_something_has_changed():
    state, _, _ = after(3, FORTY, val=["a"])
    held, _, _ = after(3, FORTY, val_split=5)
    with warnings.catch_warnings(action="error", category=LitRLWarning):
        resumed(state, FORTY, val=["a"]).train_dataloader()
        resumed(held, FORTY, val_split=5).train_dataloader()
    with pytest.warns(LitRLWarning, match="The val data has changed.*can't be compared"):
        resumed(state, FORTY, val=["b"]).train_dataloader()
    with pytest.warns(LitRLWarning, match="held out 5 prompts, and 5 of those are among the 8 held out now"):
        resumed(held, FORTY, val_split=8).train_dataloader()


STAGE = st.tuples(
    st.lists(st.integers(0, 14), min_size=8, max_size=20).filter(lambda numbers: len(set(numbers)) > 4),
    st.sampled_from([0, 0.3, 2, 4]),
    st.sampled_from(["{q}", "Solve {q}", "{q} {hint}"]),
    st.integers(1, 6),
)


@given(st.lists(STAGE, min_size=2, max_size=4))
def test_nothing_trained_on_enters_validation_whatever_changes_between_resumes(stages):
    state, trained = None, set()
    for numbers, val_split, template, steps in stages:
        data = alone(
            [{"q": f"q{n}", "hint": "h", "id": n} for n in numbers], val_split=val_split, prompt_template=template
        )
        if state:
            data.load_state_dict(state)
        trained |= set(ids(islice(data.train_dataloader(), steps)))
        assert not trained & set(ids(data.val_dataloader()))
        state = saved(data)


def test_a_run_that_has_trained_on_everything_goes_on_without_validation(tmp_path):
    fit(Reader(), RLDataModule(FORTY, batch_size=40), 1).save_checkpoint(tmp_path / "a.ckpt")
    with pytest.warns(LitRLWarning, match="asks for 5, but only 0 of its prompts have never been trained on"):
        fit(module := Reader(), RLDataModule(FORTY, val_split=5, batch_size=40), 2, tmp_path / "a.ckpt")
    assert (len(module.trained), module.validated) == (1, [])


def as_released(rows, count):
    """The places that both releases trained on, and those that they held out."""
    held_out = np.random.default_rng(0).permutation(len(rows)) < count
    return np.flatnonzero(~held_out).tolist(), np.flatnonzero(held_out).tolist()


def test_a_released_run_keeps_its_rows_less_those_whose_prompt_it_trained_on():
    rows = FORTY + FORTY[:20]
    train, val = as_released(rows, 20)
    clean = [place for place in val if rows[place] not in {rows[each] for each in train}]
    assert 0 < len(clean) < 20

    data = resumed({"step": 3, "position": 3}, rows, val_split=20)
    with pytest.warns(LitRLWarning, match=f"{20 - len(clean)} of the 20 rows that the checkpoint's run held out"):
        assert ids(islice(data.train_dataloader(), 2)) == train[3:5]
    assert ids(data.val_dataloader()) == clean

    again = resumed(saved(data), rows, val_split=20)
    assert (ids(again.train_dataloader()), ids(again.val_dataloader())) == (train[5:], clean)
    changed = resumed(saved(again), ["new", *rows], val_split=20)
    assert set(prompts(changed.val_dataloader())) == {rows[place] for place in clean}
    assert not set(prompts(changed.train_dataloader())) & {rows[place] for place in clean}


def test_a_module_that_was_loaded_from_a_released_checkpoint_validates_on_the_same_rows():
    rows = [a + b for a in "abcd" for b in "abcd"]
    given = {"policy": str(released.HERE / "model"), "lora": {"rank": 2}, "sampling": {"max_new_tokens": 1}}
    module = GRPO.load_from_checkpoint(released.HERE / "lora.ckpt", compile=False, **given)
    (episodes,) = make_trainer().predict(module, RLDataModule(rows, val_split=4))
    assert [episode.sample.id for episode in episodes] == as_released(rows, 4)[1]
    assert ids(alone(rows, val_split=4, tokenizer=TOKENIZER).val_dataloader()) != as_released(rows, 4)[1]
