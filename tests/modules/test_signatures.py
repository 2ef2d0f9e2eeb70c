"""GRPO, PPO and Settings each list the shared arguments, and must agree."""

import inspect

import pytest
from docstring_parser import parse

from lit_rl import GRPO, PPO, LitRLWarning
from lit_rl.modules.settings import Settings
from tests.support.runs import make_module

SHARED = inspect.signature(GRPO).parameters


def test_ppo_begins_with_grpos_arguments_and_changes_three_defaults():
    own = list(inspect.signature(PPO).parameters.values())[: len(SHARED)]
    assert [(p.name, p.kind, p.annotation) for p in own] == [(p.name, p.kind, p.annotation) for p in SHARED.values()]
    assert [p.name for p in own if p.default != SHARED[p.name].default] == ["group_size", "kl_coef", "kl_in"]


def test_the_settings_are_the_shared_arguments_with_any_none_filled_in():
    assert list(Settings.__annotations__) == list(SHARED)
    for name, kind in Settings.__annotations__.items():
        assert SHARED[name].annotation in (kind, kind | None), name


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_every_argument_has_a_type_and_one_description_and_is_stored(algorithm):
    parameters = inspect.signature(algorithm).parameters
    assert all(p.annotation is not p.empty and p.kind is not p.VAR_KEYWORD for p in parameters.values())
    described = [each.arg_name for owner in (algorithm, algorithm.__init__) for each in parse(owner.__doc__).params]
    assert sorted(described) == sorted(parameters)
    assert [*algorithm("absent").hparams] == [name for name in parameters if name != "trust_remote_code"]


def test_setting_an_argument_that_is_no_attribute_says_where_it_is(recwarn):
    module = make_module()
    module.group_size, module.notes = 2, []
    assert not [each for each in recwarn if each.category is LitRLWarning]
    with pytest.warns(LitRLWarning, match=r"set settings\.spare_prompts"):
        module.spare_prompts = 1
