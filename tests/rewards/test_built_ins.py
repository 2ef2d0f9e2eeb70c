import sys
from dataclasses import replace
from math import exp

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from lit_rl.errors import LitRLError
from lit_rl.rewards import (
    BLEU,
    ROUGE,
    ChrF,
    MathEquivalence,
    RegexFormat,
    Reward,
    RewardError,
    SoftLengthPenalty,
    VerlScore,
    exact_match,
    last_number,
    missing_stop,
)
from lit_rl.types import StopReason
from tests.support.judging import CHAT, judge, make_episode, make_episodes, scores, scores_of


@pytest.mark.parametrize("prompt", ["Q: ", CHAT])
def test_exact_match_takes_references_first_and_then_the_answer(prompt):
    episodes = make_episodes(
        " Paris\n", "paris", "Lutetia", "0", prompt=prompt, references=("Paris", "Lutetia"), answer=0
    )
    assert scores(exact_match, episodes) == [1, 0, 1, 0]
    assert scores(exact_match, make_episodes("0", "00", prompt=prompt, answer=0)) == [1, 0]


def test_only_the_last_assistant_turn_counts():
    turns = [("assistant", "1"), ("user", "2"), ("assistant", [{"type": "text", "text": "3"}]), ("tool", "4")]
    completion = [{"role": role, "content": content} for role, content in turns]
    assert exact_match([completion] * 4, answer=[1, 2, 3, 4]) == [0, 0, 1, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So she has 1234.", "617*2 = <<617*2=1234>>1234\n#### 1,234", 1),
        ("$1,234,567.50 in all", 1234567.5, 1),
        (r"\boxed{1{,}234}", 1234, 1),
        ("72, not 71", "#### 72", 0),
        ("x = -5", "#### -5", 1),
        ("x = −5", -5, 1),
        ("a loss of -$5", -5, 1),
        ("x = -5", 5, 0),
        ("x = 5", -5, 0),
        ("8-5", 5, 1),
        ("Answer:\n- 5", 5, 1),
        ("1,2,3", 3, 1),
        ("12,3456", 3456, 1),
        ("about .5", "0.50", 1),
        ("so...5", 5, 1),
        ("0.00001", 1e-05, 1),
        ("+7", "007", 1),
        ("9007199254740993", 9007199254740992, 0),
        pytest.param("9" * 5000, 9, 0, id="huge"),
        ("no idea", 0, 0),
        ("", 0, 0),
    ],
)
def test_last_number(completion, answer, expected):
    assert scores(last_number, [make_episode(completion, answer=answer)]) == [expected]


@given(st.integers(), st.sampled_from(["{}", "{:,}", "{:,}.00"]), st.sampled_from(["", ".", ", I think", " apples!"]))
def test_last_number_reads_any_integer(number, style, ending):
    text = f"3 + 4 = {style.format(number)}{ending}"
    assert last_number([text, text], answer=[number, number + 1]) == [1, 0]


@pytest.mark.parametrize(("columns", "message"), [({}, "nothing to compare"), ({"answer": "yes"}, "holds no number")])
def test_a_row_without_an_answer_is_an_error_and_not_a_zero(columns, message):
    with pytest.raises(RewardError, match=f"row-0.*{message}"):
        scores(last_number, make_episodes("1", **columns))


def test_missing_stop():
    episodes = [make_episode("a", stop=stop) for stop in ("stop_token", "stop_string", "length")]
    episodes.append(replace(episodes[-1], stop_reason=StopReason.DONE))
    assert scores(missing_stop, episodes) == [0, 0, -1, -1]


def test_regex_format():
    episodes = make_episodes("<a>1\n2</a>\n", "so <a>1</a>", "<a>1", prompt=CHAT)
    assert scores(RegexFormat("<a>.+</a>"), episodes) == [1, 0, 0]
    assert scores(RegexFormat("<a>.+</a>", anywhere=True), episodes) == [1, 1, 0]


def test_soft_length_penalty():
    episodes = make_episodes(*("a" * length for length in (1, 6, 7, 9, 10, 15)))
    assert scores(SoftLengthPenalty(max_tokens=10, ramp=4), episodes) == [0, 0, -0.25, -0.75, -1, -1]


def test_math_equivalence():
    cases = [
        (r"It is $\boxed{0.5}$", r"\frac{1}{2}", 1),
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", 1),
        (r"\boxed{2}", r"2\sqrt{3}", 0),
        (r"\boxed{1 + x}", "$x + 1$", 1),
        (r"\boxed{3}", r"From $1+2$ we get $\boxed{3}$.", 1),
        ("The answer is 1234.", "2 * 617 = 1234 in 7 days\n#### 1,234", 1),
        ("The answer is 7.", 7, 1),
        ("No idea", 7, 0),
        ("7", "there is none", None),
    ]
    episodes = [make_episode(completion, answer=answer) for completion, answer, _ in cases]
    assert scores(MathEquivalence(), episodes) == [expected for *_, expected in cases]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [MathEquivalence, ROUGE, BLEU, ChrF])
def test_library_rewards_run_in_a_worker(kind):
    assert scores(Reward(kind(), timeout=30), make_episodes("12", "7", answer=12)) == pytest.approx([1, 0])


@pytest.mark.parametrize(
    ("build", "completion", "expected"),
    [
        (ROUGE, "a c b", 4 / 8),  # a common subsequence of 2, in 3 and 5 words
        (lambda: ROUGE("rouge1"), "a c b", 6 / 8),
        (lambda: ROUGE("rouge2"), "a b d", 2 / 6),
        (BLEU, "a b c d", exp(1 - 5 / 4)),  # every n-gram matches, which leaves the brevity penalty
        (ChrF, "a b", 5 * 0.325 / (4 + 0.325)),  # precision 1; recall is the mean of 2/5 and 1/4
    ],
)
def test_overlap_with_the_best_reference(build, completion, expected):
    episodes = make_episodes(completion, "a b c d e", "z", "", references=("u v w x y t s r", "a b c d e"))
    found = scores(build(), episodes)
    assert found == pytest.approx([expected, 1, 0, 0])
    assert max(found) <= 1


@pytest.mark.parametrize(
    ("text", "reference", "expected"),
    [
        ("добрый день", "Добрый день!", 1),
        ("добрый вечер", "добрый день", 1 / 2),
        ("नमस्ते दुनिया", "नमस्ते दोस्त", 1 / 2),
        ("今天很好", "今天不好", 3 / 4),
        ("GPT很好", "gpt 不好", 2 / 3),
        ("cafe\u0301", "café", 1),
        ("schön", "schon", 0),
        ("مرحبا", "hello", 0),
    ],
)
def test_rouge_reads_any_script(text, reference, expected):
    assert ROUGE()([text], [reference]) == pytest.approx([expected])


@given(st.lists(st.text("aBs ing1_'-.\n", min_size=1).filter(str.strip), min_size=2, max_size=2), st.booleans())
def test_rouge_on_english_is_the_librarys(texts, stem):
    expected = RougeScorer(["rougeL"], tokenizer=DefaultTokenizer(stem)).score(*texts)["rougeL"].fmeasure
    assert ROUGE(stem=stem)(texts[1:], texts[:1]) == [expected]


def test_bleu_gives_partial_credit_without_spaces():
    pair = ["今天天气很好"], ["今天天气不好"]
    assert 0 < BLEU()(*pair)[0] == BLEU("zh")(*pair)[0] < 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: RegexFormat("("), "not a valid"),
        (lambda: SoftLengthPenalty(4, 0), "ramp"),
        (lambda: ROUGE("rougeX"), "rougeL"),
        (lambda: BLEU("words"), "13a"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(LitRLError, match=message):
        build()


@pytest.mark.parametrize(
    ("kind", "module", "extra"), [(MathEquivalence, "math_verify", "math"), (BLEU, "sacrebleu", "text")]
)
def test_a_missing_library_names_its_extra(monkeypatch, kind, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(LitRLError, match=rf"\.\[{extra}\]"):
        kind()


def test_verl_with_all_its_arguments_and_a_dict():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
        assert (data_source, extra_info) == ("gsm8k", {"split": "train"})
        return {
            "score": (solution_str == ground_truth) + bonus,
            "acc": solution_str == ground_truth,
            "pred": solution_str,
        }

    columns = {"data_source": "gsm8k", "reward_model": {"ground_truth": "7"}, "extra_info": {"split": "train"}}
    verdicts = judge(VerlScore(compute_score, {"bonus": 2}), make_episodes("7", "8", prompt=CHAT, **columns))
    assert list(verdicts.results) == ["compute_score"]
    assert scores_of(verdicts) == [3, 2]
    assert verdicts.metrics == {"acc": [1, 0]}
    assert verdicts.extras == [{"acc": True, "pred": "7"}, {"acc": False, "pred": "8"}]


def test_verl_with_an_async_function_of_two_arguments():
    async def compute_score(solution_str, ground_truth):
        return solution_str == ground_truth

    assert scores(VerlScore(compute_score), make_episodes("7", "8", reward_model={"ground_truth": "7"})) == [1, 0]
    with pytest.raises(RewardError, match="ground_truth"):
        scores(VerlScore(compute_score), make_episodes("7", reward_model={}))
