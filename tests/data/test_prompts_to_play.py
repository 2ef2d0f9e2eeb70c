"""A file that warm-starts a policy gives it the same prompts to play afterwards."""

import pytest

from lit_rl import LitRLError
from tests.data.parts import alone, sharegpt
from tests.support.templates import assistant, user

SYSTEM = {"role": "system", "content": "Be brief."}
ALPACA = {"instruction": "Add", "input": "1 2", "output": "3", "system": "Be brief.", "history": [["Hi", "Hello"]]}


def prompt_of(row, **options):
    return next(iter(alone([row], **options).train_dataloader())).samples[0].prompt


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"conversations": sharegpt(("human", "Hi"), ("gpt", "Yo")), "system": "Be brief."}, {}, [SYSTEM, user("Hi")]),
        ({"messages": [SYSTEM, user("Hi")], "system_prompt": "Be brief."}, {}, [SYSTEM, user("Hi")]),
        (
            ALPACA,
            {"prompt_column": "instruction", "system_prompt": "Be kind."},
            [SYSTEM, user("Hi"), assistant("Hello"), user("Add\n1 2")],
        ),
        (ALPACA | {"system": "", "history": []}, {"prompt_column": "instruction"}, "Add\n1 2"),
        (ALPACA, {"prompt_template": "{instruction}"}, "Add"),
        ({"prompt": [user("Hi")], "system": "linux", "history": 3}, {}, [user("Hi")]),
    ],
    ids=["ShareGPT", "a repeated system message", "Alpaca", "text", "a template", "TRL"],
)
def test_a_layouts_columns_are_part_of_the_prompt(row, options, expected):
    assert prompt_of(row, **options) == expected


def test_a_text_prompt_is_refused_beside_a_system_message():
    with pytest.raises(LitRLError, match=r"row 1: the column 'system' belongs in a chat.*as_chat"):
        prompt_of(ALPACA, prompt_column="instruction")
