"""TRL's own reward functions, as they are."""

import pytest

from lit_rl.rewards import SoftLengthPenalty
from tests.support.judging import CHAT, judge, make_episodes, scores

pytestmark = pytest.mark.slow
TEXTS = [r"<think>half</think> \boxed{\frac{1}{2}}", r"\boxed{0.5}", r"<think>aaaaaaaa</think> \boxed{2}"]


def test_trls_built_in_rewards_run_unchanged():
    from trl import rewards as trl

    functions = [
        trl.accuracy_reward,
        trl.reasoning_accuracy_reward,
        trl.think_format_reward,
        trl.get_cosine_scaled_reward(50),
        trl.get_repetition_penalty_reward(),
        trl.get_soft_overlong_punishment(36, 30),
    ]
    verdicts = judge(functions, make_episodes(*TEXTS, prompt=CHAT, solution=r"$\frac{1}{2}$"))
    found = {name: [result.score for result in results] for name, results in verdicts.results.items()}
    arguments = {
        "completions": [[{"role": "assistant", "content": text}] for text in TEXTS],
        "completion_ids": [list(map(ord, text)) for text in TEXTS],
        "solution": [r"$\frac{1}{2}$"] * 3,
    }
    assert found == {function.__name__: function(**arguments) for function in functions}
    assert found["accuracy_reward"] == [1, 1, 0]
    assert verdicts.extras[0].keys() == {"solution", "gold_parsed", "answer_parsed"}
    assert scores(SoftLengthPenalty(36, 30), make_episodes(*TEXTS)) == found["soft_overlong_punishment_reward"]
