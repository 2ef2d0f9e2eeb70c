import warnings
from itertools import islice

import datasets
import lightning as L
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import LitRLError, LitRLWarning, RLDataModule
from lit_rl.chat import ChatFormat
from lit_rl.data import prompts
from tests.data.parts import Reader, alone, fit, ids
from tests.support.templates import user
from tests.support.tiny import CHATML, make_tokenizer

TEN = [f"prompt {number}" for number in range(10)]


def first(train, **options):
    return next(iter(alone(train, **options).train_dataloader()))


def trained_ids(data, steps, ckpt_path=None, **options):
    module = Reader(**options)
    fit(module, data, steps, ckpt_path)
    return ids(module.trained)


# Rows become samples


def test_other_columns_become_metadata_and_references():
    rows = [{"Question": "a", "answer": 4, "id": "x"}, {"Question": "b", "level": 2}]
    data = alone(rows, prompt_column="question", batch_size=2)
    one, two = next(iter(data.train_dataloader())).samples
    assert (one.id, one.prompt, one.references) == ("x", "a", ("4",))
    assert (two.id, two.references, two.metadata) == (1, (), {"answer": None, "id": None, "level": 2})
    assert data.columns("train") == {"answer", "id", "level"}


def test_verl_parquet_works_unchanged(tmp_path):
    model = {"style": "rule", "ground_truth": "72"}
    rows = [{"prompt": [user("a"), {**user("b"), "name": "Al"}], "reward_model": model, "data_source": "gsm8k"}]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "verl.parquet")
    (sample,) = first(tmp_path / "verl.parquet").samples
    assert (sample.prompt, sample.references, sample.metadata["reward_model"]) == (rows[0]["prompt"], ("72",), model)


def test_several_reference_columns():
    rows = [{"prompt": "a", "one": ["b", "c"], "two": {"text": "d"}}]
    assert first(rows, reference_column=["one", "two.text"]).references == (("b", "c", "d"),)


def test_a_conversation_loses_its_answer():
    assert first([{"messages": [user("a"), {"role": "assistant", "content": "b"}]}]).prompts == ([user("a")],)


def test_a_template_fills_only_names():
    observation = first([{"q": "{n}?", "n": 7}], prompt_template=r'{q} {n} \boxed{} {{q}} {"a": {"b": 1}}')
    assert observation.prompts == (r'{n}? 7 \boxed{} {q} {"a": {"b": 1}}',)
    assert observation.metadata == ({"q": "{n}?", "n": 7},)


def test_system_prompt_and_as_chat():
    system, own = {"role": "system", "content": "s"}, {"role": "system", "content": "own"}
    observation = first(["a", [user("b")], [own, user("c")]], system_prompt="s", batch_size=3)
    assert observation.prompts == ([system, user("a")], [system, user("b")], [own, user("c")])
    assert first(["a"], as_chat=True).prompt_text == ("<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n",)


def test_template_arguments_and_tools_reach_the_template():
    tokenizer = make_tokenizer(chat_template="{{ mood }} {{ tools | tojson }}" + CHATML)
    row = {"prompt": [user("a")], "tools": [{"type": "function", "function": {"name": "add"}}]}
    (text,) = first([row], tokenizer=tokenizer, chat_template_kwargs={"mood": "calm"}).prompt_text
    assert text.startswith("calm ")
    assert '"add"' in text


def test_changing_a_sample_does_not_change_the_data():
    loader = alone([{"prompt": "a", "tags": []}]).train_dataloader()
    next(iter(loader)).metadata[0]["tags"].append("changed")
    assert next(iter(loader)).metadata == ({"tags": []},)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"question": "a"}], {}, "no column 'prompt'.*Did you mean 'question'.*prompt_column"),
        ([{"question": "a"}], {"prompt_template": "{qestion}"}, "Did you mean 'question'.*prompt_template"),
        ([{"q": "a"}, {"r": "a"}], {"prompt_template": "{q}"}, "row 2: prompt_template needs 'q'"),
        (["a"], {"prompt_template": "Solve"}, "names no column"),
        (["a"], {"reference_column": "gold"}, "no column 'gold'"),
        ([{"q": "a", "answer": "7"}], {"prompt_template": r"{q} \boxed{answer}"}, "double its braces"),
        ([{"q": "a"}, {"q": ""}], {"prompt_template": "Q: {q}"}, "row 2: prompt_template needs 'q'"),
        (pandas.DataFrame({"q": [1.0, None]}), {"prompt_template": "Q: {q}"}, "row 2: prompt_template needs 'q'"),
        ([{"prompt": "a", "gold": "5", "references": "Smith"}], {"reference_column": "gold"}, "Rename it"),
        (["a", " "], {}, "row 2: 'prompt' is empty"),
        ([{"prompt": 7}], {}, "row 1: a prompt must be text or a list of messages"),
        ([[{"speaker": "human", "value": "a"}]], {}, "row 1: a message must be like"),
        ([[user([{"type": "image_url"}])]], {}, "row 1: the row's messages have 1 places for a picture"),
        (["a\ud800"], {}, "row 1: .*surrogate"),
        ([[user("a")]], {"tokenizer": make_tokenizer(chat_template=None)}, "row 1: .*no chat template"),
        (["a"], {"tokenizer": None}, "needs a tokenizer"),
        (["a"], {"batch_size": 0}, "batch_size must be at least 1"),
        (["a"], {"overlong": "cut"}, "overlong must be one of"),
        (["a"], {"val_split": 0.5}, "would hold out 1 prompts"),
        (["aaa"], {"max_prompt_tokens": 2, "overlong": "drop"}, "every prompt is over 2 tokens"),
        ([[user("a")]], {"max_prompt_tokens": 2, "overlong": "cut_left"}, "no room"),
    ],
)
def test_mistakes_show_at_setup(rows, options, message):
    with pytest.raises(LitRLError, match=message):
        alone(rows, **options)


# Overlong prompts


@pytest.mark.parametrize("as_chat", [False, True])
def test_the_limit_is_exact(as_chat):
    limit = len(first(["abcd"], as_chat=as_chat).prompt_tokens(0))
    alone(["abcd"], as_chat=as_chat, max_prompt_tokens=limit)
    with pytest.raises(LitRLError, match=f"row 2: .*{limit + 1} tokens.*drop"):
        alone(["abcd", "abcde"], as_chat=as_chat, max_prompt_tokens=limit)


def test_dropped_prompts_are_counted():
    with pytest.warns(LitRLWarning, match="dropped 2 of 4 prompts"):
        data = alone(["a", "toolong", "b", "longer still"], max_prompt_tokens=3, overlong="drop")
    assert (ids(data.train_dataloader()), data.dropped) == ([0, 2], 2)


@pytest.mark.parametrize(("side", "kept"), [("cut_left", "def"), ("cut_right", "abc")])
def test_cuts_keep_the_markers(side, kept):
    expected = first([kept], as_chat=True).prompt_tokens(0)
    assert first(["abcdef"], as_chat=True, overlong=side, max_prompt_tokens=len(expected)).prompt_tokens(0) == expected


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_dropping_beyond_the_budget_still_depends_only_on_position(monkeypatch):
    monkeypatch.setattr(prompts, "UP_FRONT_BYTES", 0)
    options = {"max_prompt_tokens": 3, "overlong": "drop", "shuffle": True, "batch_size": 2}
    rows = ["a", "toolong"] * 10
    data = alone(rows, **options)
    assert data.dropped == 1
    unbroken = ids(data.train_dataloader())
    assert (set(unbroken), data.dropped) == (set(range(0, 20, 2)), 10)
    resumed = alone(rows, **options).train_dataloader()
    resumed.load_state_dict({"step": 4, "position": 8})
    assert ids(resumed) == unbroken[8:]
    assert ids(data.predict_dataloader()) == list(range(0, 20, 2))


def test_short_prompts_are_not_tokenised_at_setup(monkeypatch):
    calls, encode = [], ChatFormat.encode_prompt
    monkeypatch.setattr(ChatFormat, "encode_prompt", lambda *args: calls.append(args) or encode(*args))
    alone(TEN * 100, as_chat=True, max_prompt_tokens=100)
    assert len(calls) == 1


# Order


@given(st.integers(1, 10), st.integers(1, 12))
def test_batches_are_full_and_each_pass_has_every_row_once(count, batch_size):
    loader = alone(TEN[:count], batch_size=batch_size, shuffle=True).train_dataloader()
    batches = [*loader, *loader]
    assert [len(batch) for batch in batches] == [batch_size] * 2 * -(-count // batch_size)
    assert sorted(ids(batches)[:count]) == sorted(ids(batches)[count : 2 * count]) == list(range(count))


def test_a_loader_alone_resumes():
    loader, resumed = (alone(TEN, batch_size=3, shuffle=True).train_dataloader() for _ in range(2))
    batches = iter(loader)
    list(islice(batches, 1))
    resumed.load_state_dict(loader.state_dict())
    assert ids([*resumed, *resumed]) == ids([*batches, *loader])


def test_the_seed_and_the_pass_decide_the_order():
    data = RLDataModule(TEN, batch_size=5)
    order = trained_ids(data, 4)
    assert order[:10] != order[10:]
    assert trained_ids(data, 4) == order != trained_ids(data, 4, seed=1)


def test_an_abandoned_rollout_is_drawn_again():
    assert trained_ids(RLDataModule(TEN, batch_size=3), 6, abandon=[1, 3]) == trained_ids(
        RLDataModule(TEN, batch_size=3), 6
    )


@pytest.mark.parametrize("val", [None, ["v"]])
@pytest.mark.parametrize("stop", [1, 3, 4, 5, 8])
def test_a_resumed_run_continues_the_stream_at_any_batch_size(tmp_path, stop, val):
    stream = trained_ids(RLDataModule(TEN, batch_size=1), 40)
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "during", every_n_train_steps=stop)
    fit(Reader(), RLDataModule(TEN, val, batch_size=3), stop, callbacks=[saver]).save_checkpoint(
        tmp_path / "after.ckpt"
    )
    for name in ("during.ckpt", "after.ckpt"):
        for size in (2, 3):
            resumed = trained_ids(RLDataModule(TEN, val, batch_size=size), stop + 5, tmp_path / name)
            assert resumed == stream[3 * stop : 3 * stop + 5 * size]


# Stages


def test_evaluation_has_each_row_once_and_prediction_falls_back():
    assert [len(batch) for batch in alone(val=TEN, val_batch_size=4).val_dataloader()] == [4, 4, 2]
    assert ids(alone(test=TEN, val_batch_size=4, shuffle=True).test_dataloader()) == list(range(10))
    for sources in (["train"], ["train", "val"], ["train", "val", "test"]):
        (batch,) = alone(**{source: [source] for source in sources}).predict_dataloader()
        assert batch.prompts == (sources[-1],)
    with pytest.raises(LitRLError, match=r"no val data\. Set val or val_split"):
        alone(TEN).setup("validate")


@pytest.mark.parametrize("val_split", [0.3, 3])
def test_a_held_out_split_is_never_trained_on(val_split):
    held_out = []
    for seed in (0, 1):
        module = Reader(seed)
        fit(module, RLDataModule(TEN, val_split=val_split, batch_size=7), 1)
        assert sorted(ids(module.trained) + ids(module.validated)) == list(range(10))
        held_out.append(ids(module.validated))
    assert held_out[0] == held_out[1]


def test_no_validation_data_is_no_cause_for_a_warning():
    module = Reader()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(module, RLDataModule(TEN, batch_size=5), 3)
    assert not [warning for warning in caught if issubclass(warning.category, UserWarning)]
    assert not module.validated


def test_setup_reads_once(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("a\nb\n")
    data = alone(path)
    path.unlink()
    data.setup("fit")
    assert ids(data.train_dataloader()) == [0, 1]


def test_the_module_sets_the_limit_and_may_need_no_prompts():
    with pytest.raises(LitRLError, match="max_prompt_tokens is 4"):
        fit(Reader(max_prompt_tokens=4), RLDataModule(TEN, max_prompt_tokens=100), 1)
    module = Reader(has_environment=True)
    fit(module, RLDataModule("seeds", batch_size=2), 1)
    (batch,) = module.trained
    assert (batch.prompts, batch.prompt_ids.shape, set(batch.metadata[0])) == (("", ""), (2, 0), {"seed"})
