import math
import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl import LitRLError, LitRLWarning, RLDataModule
from tests.support.templates import assistant, user
from tests.support.tiny import make_tokenizer

TOKENIZER = make_tokenizer()
END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
AB = TOKENIZER.encode("ab")
TOOLS = [{"type": "function", "function": {"name": "add"}}]


def row(*messages, score=1.0, steps=(), **columns):
    outputs = [{"step_index": index, "base_reward": reward} for index, reward in dict(steps).items()]
    return {"messages": list(messages), "evaluation_result": {"score": score, "step_outputs": outputs}, **columns}


def load(rows, **options):
    data = RLDataModule(rows, **{"tokenizer": TOKENIZER, "shuffle": False, "batch_size": 1} | options)
    data.setup("fit")
    return data


def batch_of(rows, **options):
    return next(iter(load(rows, **options).train_dataloader()))


def step_of(message, **columns):
    return batch_of([row(user("q"), message, **columns)]).episodes[0].steps[0]


WORDS = st.text("abc", min_size=1, max_size=4)
CONVERSATIONS = st.lists(st.tuples(WORDS, WORDS, st.integers(1, 9)), min_size=1, max_size=3)


@given(st.lists(CONVERSATIONS, min_size=1, max_size=3))
def test_tokens_are_the_templates_and_rewards_land_on_the_ends_of_turns(conversations):
    rows = []
    for number, turns in enumerate(conversations):
        messages = [message for asked, said, _ in turns for message in (user(f"{number}{asked}"), assistant(said))]
        rows.append(row(*messages, score=100, steps=enumerate(reward for _, _, reward in turns)))
    batch = batch_of(rows, batch_size=len(rows))
    for index, turns in enumerate(conversations):
        ids, mask = batch.observation.input_ids[index], batch.observation.attention_mask[index]
        rendered = TOKENIZER.apply_chat_template(rows[index]["messages"], tokenize=False)
        assert TOKENIZER.decode(ids[mask]) == rendered.removesuffix("\n")
        assert mask.tolist() == sorted(mask.tolist())
        assert TOKENIZER.decode(ids[batch.action_mask[index]]) == "".join(f"{turn[1]}<|im_end|>" for turn in turns)
        expected = [reward for _, _, reward in turns]
        expected[-1] += 100
        assert batch.rewards[index, batch.action_mask[index] & (ids == END)].tolist() == expected
        assert batch.rewards[index].abs().sum() == sum(expected)


def test_episodes_with_one_opening_form_a_group_and_batch_size_counts_groups():
    rows = [row(user(asked), assistant(said), ground_truth=asked) for asked, said in ("a1", "b2", "a3", "c4")]
    data = load([*rows, row(user("a"), assistant("5"), tools=TOOLS)], val=rows, batch_size=2)
    batches = [[(e.group, e.steps[0].action) for e in batch.episodes] for batch in data.train_dataloader()]
    assert data.recorded
    assert [len(batch) for batch in data.train_dataloader()] == [2, 2]
    assert batches == [[(0, "1"), (0, "3"), (1, "2")], [(0, "4"), (1, "5")]]
    (openings,) = data.val_dataloader()
    assert openings.prompts == ([user("a")], [user("b")], [user("c")])
    assert openings.references == (("a",), ("b",), ("c",))


def test_score_weight_turn_ids_and_given_turns():
    messages = [user("a"), assistant("shown", weight=0), user("b"), assistant("c"), user("d")]
    messages += [assistant("e", turn_id="last"), user("bye")]
    (episode,) = batch_of([row(*messages, score=3, steps={1: 1, "last": 2})], score_weight=0).episodes
    assert episode.prompt == [user("a"), assistant("shown"), user("b")]
    assert [(step.action, step.reward) for step in episode.steps] == [("c", 1), ("e", 2)]
    assert (episode.total_reward, episode.final_observation) == (3, [user("bye")])


def test_tools_calls_and_results_are_rendered():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
    messages = [user("q"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "42"}, assistant("done")]
    (episode,) = batch_of([row(*messages, tools=TOOLS)]).episodes
    assert '"add"' in TOKENIZER.decode(episode.prompt_ids)
    assert '"arguments": {"a": 2}' in episode.steps[0].action
    assert "42" in TOKENIZER.decode(episode.steps[1].observation_ids)


def test_invalid_and_missing_scores_are_unscored():
    rows = [row(user("q"), assistant("a")) for _ in range(2)] + [{"messages": [user("q")]}]
    rows[1]["evaluation_result"]["is_score_valid"] = False
    with pytest.warns(LitRLWarning, match="2 of 3 episodes have no valid score"):
        batch = batch_of(rows)
    assert [episode.score for episode in batch.episodes] == [1, None, None]
    assert batch.rewards.sum(dim=1).tolist() == [1, 0, 0]


def test_rows_that_were_never_evaluated_are_prompts():
    data = load([{"messages": [user("q")], "evaluation_result": None}])
    assert not data.recorded
    assert next(iter(data.train_dataloader())).prompts == ([user("q")],)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "logprobs",
    [
        [-1, -2],
        {"content": [{"token": "a", "logprob": -1}, {"token": "b", "logprob": -2}]},
        {"tokens": ["a", "b"], "token_logprobs": [-1, -2]},
    ],
)
def test_logprobs_that_match_are_used(logprobs):
    step = step_of(assistant("ab", logprobs=logprobs))
    assert step.action_ids == (*AB, END)
    assert step.logprobs == pytest.approx((-1, -2, math.nan), nan_ok=True)


@pytest.mark.parametrize(
    "logprobs", [[-1], [-1] * 4, [-1, 2], [-1, None], [{"token": "ab", "logprob": -1}, {"token": "", "logprob": -2}]]
)
def test_logprobs_that_do_not_match_are_not(logprobs):
    with pytest.warns(LitRLWarning, match="log-probabilities don't match"):
        assert step_of(assistant("ab", logprobs=logprobs)).logprobs is None


def test_recorded_ids_are_the_tokens():
    ids = [*AB, TOKENIZER.eos_token_id]  # not what the template would end the turn with
    payload = {"completion_token_ids": ids, "completion_logprobs": [-1, -1, -1]}
    for step in (
        step_of(assistant("ab", token_ids=ids, logprobs=[-1] * 3)),
        step_of(assistant("ab", logprobs={"content": [{"token_id": token, "logprob": -1} for token in ids]})),
        step_of(assistant("ab"), execution_metadata={"extra": payload}),
        step_of(
            assistant("ab"),
            execution_metadata={"extra": {"assistant_turn_payloads": [{"assistant_turn_index": 0, **payload}]}},
        ),
    ):
        assert (step.action_ids, step.logprobs) == (tuple(ids), (-1, -1, -1))


@pytest.mark.parametrize("ids", [[40, 41], [10**6, 5]])
def test_another_tokenizers_ids_are_not_used(ids):
    with pytest.warns(LitRLWarning, match="don't spell their message"):
        step = step_of(assistant("ab", token_ids=ids, logprobs=[-1, -1]))
    assert (step.action_ids, step.logprobs) == ((*AB, END), None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"evaluation_result": {"score": math.nan}}, "score must be a finite number"),
        ({"evaluation_result": 1.0}, "evaluation_result must be like"),
        ({"evaluation_result": {"score": 1, "step_outputs": [{"step_index": 0}]}}, "base_reward must be"),
        (
            {"evaluation_result": {"score": 1, "step_outputs": [{"step_index": 0, "base_reward": 1}] * 2}},
            "2 step outputs have step_index 0",
        ),
        ({"messages": [user("q")]}, "no assistant message"),
        ({"messages": [assistant("a")]}, "no message before"),
        ({"messages": "q"}, "list of messages"),
        ({"messages": None}, "list of messages"),
    ],
)
def test_a_bad_row_is_named_at_setup(change, message):
    good = row(user("q"), assistant("a"))
    with pytest.raises(LitRLError, match=f"row 2: .*{message}"):
        load([good, good | change])


WRITER = """
from eval_protocol.models import EvaluateResult, EvaluationRow, Message, StepOutput

call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 2}'}}
logprobs = {"content": [{"token": "4", "logprob": -0.5}]}
for valid in (True, False):
    messages = [
        Message(role="user", content=[{"type": "text", "text": "q"}]),
        Message(role="assistant", content=None, tool_calls=[call]),
        Message(role="tool", content="4", tool_call_id="1"),
        Message(role="assistant", content="4", logprobs=logprobs),
    ]
    result = EvaluateResult(score=1, is_score_valid=valid, step_outputs=[StepOutput(step_index=0, base_reward=0.25)])
    tools = [{"type": "function", "function": {"name": "add"}}]
    row = EvaluationRow(messages=messages, tools=tools, ground_truth="4", evaluation_result=result)
    with open("rows.jsonl", "a") as file:
        print(row.model_dump_json(exclude_none=not valid), file=file)
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_rows_written_by_eval_protocol(tmp_path):
    """The package pins many others, so it gets its own environment. EVAL_PROTOCOL_PYTHON names one to reuse."""
    python = os.environ.get("EVAL_PROTOCOL_PYTHON")
    if python is None:
        python = tmp_path / "venv/bin/python"
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "eval-protocol==0.3.33"], check=True)
    offline = os.environ | {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}  # or importing it fetches a price list
    subprocess.run([python, "-c", WRITER], cwd=tmp_path, env=offline, check=True)

    with pytest.warns(LitRLWarning, match="1 of 2 episodes"):
        scored, unscored = batch_of(tmp_path / "rows.jsonl").episodes
    assert ([step.reward for step in scored.steps], scored.score, unscored.score) == ([0.25, None], 1, None)
    assert (scored.prompt, scored.sample.references) == ([user("q")], ("4",))
    assert scored.steps[1].logprobs[0] == -0.5
    assert (scored.group, scored.context_ids) == (unscored.group, unscored.context_ids)
