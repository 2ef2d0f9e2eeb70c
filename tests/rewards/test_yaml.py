import jsonargparse
import pytest

from lit_rl.rewards.reward import Rewards
from lit_rl.rewards.reward_set import RewardSet
from tests.rewards.classifiers import make_classifier
from tests.support.judging import STATE, make_episodes
from tests.support.tiny import make_tokenizer

FUNCTION = "lit_rl.rewards.last_number"
WRAPPED = f"{{class_path: lit_rl.rewards.Reward, init_args: {{function: {FUNCTION}, timeout: 2, on_failure: 0.0}}}}"


class Module:
    def __init__(self, rewards: Rewards | None = None):
        self.rewards = RewardSet(rewards)


def build(rewards, *overrides):
    """Parse, dump, parse the dump and instantiate that."""
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(Module, "model")
    dump = parser.dump(parser.parse_args([f"--config=model: {{rewards: {rewards}}}", *overrides]))
    config = parser.parse_string(dump)
    assert parser.dump(config) == dump
    return parser.instantiate(config).model.rewards


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ("null", {}),
        (FUNCTION, {"last_number": (None, "stop")}),
        (f"{{correct: {FUNCTION}}}", {"correct": (None, "stop")}),
        (WRAPPED, {"last_number": (2, 0)}),
        (f"[{WRAPPED}, lit_rl.rewards.missing_stop]", {"last_number": (2, 0), "missing_stop": (None, "stop")}),
        (f"{{a: {WRAPPED}, b: {FUNCTION}}}", {"a": (2, 0), "b": (None, "stop")}),
        ("{class_path: lit_rl.rewards.ChrF}", {"chrf": (None, "stop")}),
        ("{overlap: lit_rl.rewards.ChrF}", {"overlap": (None, "stop")}),
    ],
)
def test_every_form_survives_a_dump(rewards, expected):
    assert {name: (term.timeout, term.on_failure) for name, term in build(rewards).terms.items()} == expected


def test_overrides_reach_into_a_dict():
    terms = build(f"{{a: {WRAPPED}}}", "--model.rewards.a.timeout=5", f"--model.rewards.b={FUNCTION}").terms
    assert (list(terms), terms["a"].timeout) == (["a", "b"], 5)


def test_a_classifier_and_a_users_module(tmp_path, monkeypatch):
    make_classifier().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "rewards_of_mine.py").write_text("def length(completions):\n    return map(len, completions)\n")
    monkeypatch.syspath_prepend(tmp_path)
    classifier = f"{{class_path: lit_rl.rewards.Classifier, init_args: {{model: {tmp_path}, label: good}}}}"
    timed = "{class_path: lit_rl.rewards.Reward, init_args: {function: rewards_of_mine.length, timeout: 60}}"
    rewards = build(f"{{sentiment: {classifier}, length: {timed}}}")
    results = rewards(make_episodes("abc"), None, STATE).results
    rewards.close()
    assert 0 < results["sentiment"][0].score < 1
    assert results["length"][0].score == 3
