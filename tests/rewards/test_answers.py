"""The answer checkers, on answers as data sets and models write them. The cases are model-labelled."""

import unicodedata
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_rl.errors import LitRLError
from lit_rl.rewards import MathEquivalence, exact_match, last_number

MATH = MathEquivalence()
MARKED = [
    "<answer>12</answer>",
    "Use <answer>7</answer> tags.\n<answer>\n12\n</answer> That took 3 steps.",
    r"<answer>\boxed{12}</answer>",
    r"Each has $\boxed{3}$, so the 4 have $\boxed{12}$ in 2 rows.",
    "Step 1:\n\\[ \\boxed{3} \\]\n\\[ \\boxed{12} \\]",
    r"\boxed{12}. I put it in \boxed{} as asked, and then \boxed{7",
    r"\fbox{12}, \boxed{\boxed{12}}",
    "3 * 4 = <<3*4=12>>12\n#### 12\n\nQuestion: What is 5 + 6?",
    "**Final Answer:** 12\n\nCheck: 12 / 4 = 3",
    "### Final Answer\n12\n\nChecked in 3 ways.",
    "The answer is 7. Wait, the answer is **12**. It took 3 steps.",
    "The answer is 12, because 12 / 4 = 3.",
    "答案是：12。共3步。",
    "Ответ: 12. Проверка: 12 / 4 = 3",
]
UNMARKED = [
    "Answer: 3 * 2 = 6 in May.\nThen 6 + 6 = 12.",
    "Answer: 3 pens come in a box. So there are 12.",
    "Answer:\n1. Multiply 3 by 4.\n2. We get 12.",
    "#### 1. Multiply\nWe get 12.",
    "#### Step 1\nWe get 12.",
    "It makes 12. So the answer is correct.",
    "The answer is:\n\\[\n12\n\\]",
    "Final answer: She has 12 apples.",
    "She had $5 and then $7, so now she has $12.",
    "So x = 12.",
    "Week 3:120 - 108 = $12.00 a month",
    "3 boxes * 400% = 12cm",
    "It is $1/month * 12 = $12/year",
    "总共有12个苹果。",
]


@pytest.mark.parametrize("check", [exact_match, last_number, MATH])
def test_every_checker_finds_a_marked_answer(check):
    for answer in (12, 3, 7):
        found = check(MARKED, answer=[answer] * len(MARKED))
        assert dict(zip(MARKED, found, strict=True)) == dict.fromkeys(MARKED, answer == 12)


@pytest.mark.parametrize("check", [last_number, MATH])
def test_a_heading_or_a_remark_hides_no_answer(check):
    for answer in (12, 3, 1):
        found = check(UNMARKED, answer=[answer] * len(UNMARKED))
        assert dict(zip(UNMARKED, found, strict=True)) == dict.fromkeys(UNMARKED, answer == 12)


def test_exact_match_finds_words_too():
    texts = ["The answer is New York.", "Answer: New York City", "It is New York", "<answer></answer>"]
    assert exact_match(texts, answer=["New York"] * 4) == [1, 0, 0, 0]
    assert exact_match(["cafe\u0301"], answer=["café"]) == [1]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("Answer: St. Louis", "St. Louis", "Answer: St. Paul"),
        ("The answer is John F. Kennedy. He won.", "John F. Kennedy", "John F"),
        ("Answer: J. K. Rowling", "J. K. Rowling", "J"),
        ("Answer: U.S. Navy.", "U.S. Navy", "U.S"),
        ("Answer: B. Paris", "B", "Paris"),
        ("The answer is vitamin C. It helps.", "vitamin C", "C"),
        ("The answer is 12 V. It took 3 steps.", "12 V", "12"),
        (r"\boxed{\text{Paris}}", "Paris", "text"),
    ],
)
def test_exact_match_reads_a_name_whole(text, right, wrong):
    assert exact_match([text] * 2, answer=[right, wrong]) == [1, 0]


# What is written, what it equals, and a part of it that a careless reader would take.
NUMBERS = [
    ("7/2", "3.5", "1/2"),
    ("7 / 2", r"\frac{7}{2}", "2"),
    (r"-\dfrac{7}{2}", "-3.5", "3.5"),
    (r"\frac12", "0.5", "12"),
    ("3 1/2", "3.5", "1/2"),
    (r"3\frac{1}{2}", "7/2", "1.5"),
    ("3½", "3.5", "3"),
    ("1/3", 1 / 3, "0.33"),
    ("1 234 567", "1234567", "567"),
    ("1\u202f234", "1234", "234"),
    (r"10\,000", "10000", "0"),
    (r"\$1,\!234.50", "1234.5", "234.5"),
    ("1'234", "1234", "234"),
    ("12,34,567", "1234567", "567"),
    ("–5", "-5", "5"),
    ("－１２．５", "-12.5", "5"),
    ("١٬٢٣٤٫٥", "1234.5", "5"),
    ("१२३", "123", "3"),
    ("2^{10}", "1024", "10"),
    ("10³", "1000", "10"),
    (r"1.5 \times 10^{-3}", "0.0015", "-3"),
    ("1.5e-3", "0.0015", "3"),
    ("5 cm^2", "5", "2"),
    (r"5 \text{ m}^2", "5", "2"),
    (r"90^\circ", "90", "0"),
    (r"2\sqrt{3}", "2√3", "3"),
    (r"\frac{\sqrt{3}}{2}", r"\dfrac{\sqrt{3}}{2}", "2"),
    (r"4\pi", "4π", "4"),
    ("3:45", "3:45", "4:45"),
    ("3万5千", "35000", "5"),
    ("1.2亿", "120000000", "1.2"),
    ("七十二", "72", "2"),
    ("一万零三百五", "10350", "10305"),
]


@pytest.mark.parametrize("check", [last_number, pytest.param(MATH, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("written", "same", "other"), NUMBERS)
def test_a_number_is_read_whole(check, written, same, other):
    texts = [written, f"The answer is {written}.", rf"So $\boxed{{{written}}}$"]
    assert check(texts * 2, answer=[same] * 3 + [other] * 3) == [1, 1, 1, 0, 0, 0]
    assert check([str(same), other], answer=[written] * 2) == [1, 0]


@pytest.mark.parametrize(
    ("written", "same", "other"),
    [
        ("3,5", "3.5", "5"),
        ("0,125", "0.125", "125"),
        ("1.234,56 €", "1234.56", "56"),
        ("1.234.567", "1234567", "567"),
        ("$1.5 million", "1,500,000", "15"),
        ("1.5 million", "1.5", "1500"),
        ("25%", "25", "0.25"),
        ("at 3:00 pm", "3", "0"),
        ("x_1 = 4 and so is x_2", "4", "2"),
        ("温度是-5度", "-5", "5"),
        ("5千克", "5", "5000"),
        ("1/0", "1/0", "0"),
        (r"\frac{x}{2}", r"\dfrac{x}{2}", "2"),
        (r"\sqrt[3]{2}", r"\sqrt[3]{2}", r"\sqrt{2}"),
        (r"\log_2 3", r"\log_{2} 3", "3"),
        (r"0.\overline{3}", r"0.\overline{3}", "3"),
        ("1011_2", "1011_{2}", "2"),
        (r"60 \frac{\text{km}}{\text{h}}", "60", "0"),
        ("5/1/2024", "5/1/2024", "6/1/2024"),
    ],
)
def test_last_number_reads_prose(written, same, other):
    assert last_number([written] * 2, answer=[same, other]) == [1, 0]


ZEROS = [code for code in range(0x20000) if unicodedata.decimal(chr(code), None) == 0]


@given(st.fractions(max_denominator=999), st.sampled_from(["{}/{}", r"\frac{{{}}}{{{}}}"]), st.sampled_from(ZEROS))
def test_any_fraction_in_any_digits(number, style, zero):
    text = style.format(*number.as_integer_ratio()).translate({ord("0") + digit: zero + digit for digit in range(10)})
    assert last_number([f"So 1 + 2 = {text}."] * 2, answer=[number, 2 * number + Fraction(1, 1000)]) == [1, 0]


@given(st.lists(st.sampled_from([*"019,./ ^{}-$:e万十½²\n", r"\frac", r"\boxed{", r"\sqrt", "Answer:", "####"])))
def test_no_text_makes_last_number_fail(pieces):
    assert last_number(["".join(pieces)], answer=["7"]) == [0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "piece", ["1", "1,", "1 ", "1/", "1万", "{", r"\boxed{1},", r"\frac{", "Answer: ", r"\(", "$1 ", " "]
)
def test_a_policy_that_loops_is_read_to_its_end(piece):
    texts = [piece * 10_000 + ". So 7.", "Answer: " + piece * 10_000]
    assert (
        last_number(texts, answer=[5, 5]) == exact_match(texts, answer=[5, 5]) == MATH(texts, answer=[5, 5]) == [0, 0]
    )


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        (r"Answer: 2\sqrt{3}", "2", 0),
        (r"Answer: 2\sqrt{3}", r"\sqrt{12}", 1),
        (r"So the side is 2\sqrt{3} long", "2", 0),
        ("So the side is 2*sqrt(3).", r"2\sqrt{3}", 1),
        (r"\boxed{27}", "8 and 27", 0),
        (r"\boxed{27, 8}", "8 and 27", 1),
        (r"\boxed{8 \text{ and } 27}", "$8$ and $27$", 1),
        (r"$x = \boxed{8}$ or $x = \boxed{27}$", "8, 27", 1),
        (r"\boxed{8} or \boxed{27}", "27", 0),
        ("The answer is 8 or 27.", "27", 0),
        (r"\boxed{(1,234)}", "(1, 234)", 1),
        (r"\boxed{(3, \frac{\pi}{2})}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{(-\infty, 0] \cup [1, 2)}", r"(-\infty,0]\cup[1,2)", 1),
        (r"\boxed{\begin{pmatrix} 1 \\ 2 \end{pmatrix}}", "\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}", 1),
        (r"\boxed{\begin{pmatrix} 3 \\ 2 \end{pmatrix}}", "\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}", 0),
        (r"\boxed{2ab}", "2", 0),
        (r"\boxed{3xyz + 1}", "1 + 3xyz", 1),
        (r"\boxed{abc + 1}", "1", 0),
        (r"\boxed{\frac{abc}{2}}", "2", 0),
        (r"\boxed{y = 2x + 3}", "y = 3 + 2x", 1),
        (r"\boxed{\theta = 3}", r"\alpha = 3", 0),
        (r"\boxed{6 - 5i}", "6-5i", 1),
        (r"\boxed{\text{Evelyn}}", "Evelyn", 1),
        (r"\boxed{\text{no solution}}", "no solution", 1),
        (r"\boxed{12 \text{ apples}}", "12", 1),
        (r"\boxed{50\%}", "0.5", 1),
        ("The answer is B.", "B", 1),
        ("The answer is (B).", "B", 1),
        ("The answer is B.", "C", 0),
        ("It is $x^2 + 1$, as we saw.", "1 + x^2", 1),
        ("Therefore, the total is 72, as required.", "72", 1),
        ("The total is 72 (in dollars).", "72", 1),
        ("- Total: 72", "72", 1),
        ("<think>It is 7</think>", "7", 0),
    ],
)
def test_math_equivalence(text, answer, expected):
    assert MATH([text], answer=[answer]) == [expected]


@pytest.mark.slow
def test_math_equivalence_works_on_any_thread():
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(MATH, [r"\boxed{1 + 1}", "2"], answer=[n, "there is none"]) for n in range(4)]
        assert [call.result() for call in calls] == [[n == 2, None] for n in range(4)]
        with pytest.raises(LitRLError, match="nothing to compare"):
            threads.submit(MATH, ["2"]).result()


@pytest.mark.slow
def test_it_gives_up_there_too_on_an_endless_expression():
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(MATH, [r"\boxed{9^{9^{9^{9}}}}", "2"], answer=[2, 2]).result() == [0, 1]
