"""Text stays as typed: in a config, in a flag, and in the config that a run saves."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from lit_rl.cli import main
from lit_rl.cli.parsing import Parser
from lit_rl.cli.training import parse
from tests.cli.texts import Holder

JUDGE = "tests.cli.texts.Judge"
PIECES = [*"#:-[]{}'\"\\$ \n\t,&*!|>?%@~a1.é\x85\u2028\x1b", "null", "yes", "1e3", "0x_", "${", "???", "--", ": "]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join) | st.text(max_size=8)
EXAMPLES = ["### Q: {prompt}", "####", "yes", "1e3", "08", "null", "[a]", "{a}", "a: b", "a # b", "a\n- b\n", "---"]
EXAMPLES += ["", " ", "--", "\\???", '{"a": 1}', "Say ${oc.env:HOME}", "\\${a} ${", "0x_", "2001-01-01", "a\x85b"]


def escaped(text):
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def with_examples(test):
    for text in EXAMPLES:
        test = example(text)(test)
    quick = settings(
        max_examples=10, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    return quick(given(TEXTS)(test))


@pytest.fixture(scope="module")
def read():
    """Gives the settings that some arguments make, having checked that their saved config makes the same."""
    parser = Parser(exit_on_error=False)
    parser.add_argument("-c", action="config")
    parser.add_class_arguments(Holder, "it", sub_configs=True)

    def read(*arguments):
        config = parser.parse_args(arguments)
        again = parser.parse_string(parser.dump(config, skip_unset=False))
        holder = parser.instantiate(config).it
        assert repr(parser.instantiate(again).it) == repr(holder)
        return holder

    return read


@with_examples
def test_any_text_survives_a_file_and_the_saved_config(read, text):
    def everywhere(text, judge):
        inner = {"text": text, "stop": text, "anything": text, "extra": {"a": text, "b": [{"c": text}]}}
        return inner | {"judge": judge(inner), "parts": {"a": {"template": text, "weight": 2}}, "many": [text, text]}

    config = everywhere(escaped(text), lambda inner: {"class_path": JUDGE, "init_args": inner})
    holder = read("-c", yaml.safe_dump({"it": config}, default_style='"'))
    assert holder.described() == everywhere(text, dict)
    assert {type(holder.anything), type(holder.judge.extra["a"]), type(holder.parts["a"].template)} == {str}


@with_examples
def test_any_text_but_null_survives_a_flag_and_the_saved_config(read, text):
    flags = [
        f"--it.{name}={escaped(text)}" for name in ("text", "judge.text", "judge.part.template", "parts.a.template")
    ]
    holder = read("--it.judge", JUDGE, "--it.parts", "{a: {weight: 2}}", *flags)
    assert holder.parts["a"].weight == 2
    found = {holder.text, holder.judge.text, holder.judge.part.template, holder.parts["a"].template}
    assert found == {None if text in ("null", "Null", "NULL", "~") else text}


@pytest.mark.parametrize(
    ("flag", "stop", "anything"),
    [
        ("####", "####", "####"),
        ("Answer: yes", "Answer: yes", "Answer: yes"),
        ("1 # one", "1 # one", "1 # one"),
        ("[INST] a", "[INST] a", "[INST] a"),
        ("false", "false", False),
        ("1e3", "1e3", 1000.0),
        ("null", None, None),
        ('["\\n", "#", "1"]', ["\n", "#", "1"], ["\n", "#", "1"]),
    ],
)
@pytest.mark.parametrize("by_variable", [False, True])
def test_a_flag_or_a_variable_is_data_only_if_it_looks_so_and_the_setting_takes_that(
    read, monkeypatch, flag, stop, anything, by_variable
):
    monkeypatch.setenv("VALUE", flag)
    names = [f"--it.{place}{name}" for place in ("", "judge.") for name in ("stop", "anything", "extra.a")]
    holder = read("--it.judge", JUDGE, *(f"{name}={'${oc.env:VALUE}' if by_variable else flag}" for name in names))
    for part in (holder, holder.judge):
        assert (part.stop, part.anything, part.extra) == (stop, anything, {"a": anything})


@pytest.mark.parametrize("text", ["007", "true", "null", "1e3", "[a]", "a: b"])
def test_quoted_text_stays_text_under_dict_kwargs(read, text):
    options = f'{{quoted: "{text}", inside: ["{text}"], bare: 8}}'
    config = f"it: {{judge: {{class_path: tests.cli.texts.Loose, dict_kwargs: {options}}}}}"
    found = read("-c", config, "--it.judge.dict_kwargs.flag=9").judge.options
    assert found == {"quoted": text, "inside": [text], "bare": 8, "flag": 9}
    assert type(found["quoted"]) is type(found["inside"][0]) is str


def test_a_rewards_dict_kwargs_survive_interpolation_and_the_saved_config(project):
    reward = '{class_path: tests.cli.texts.Loose, dict_kwargs: {pin: "007", size: "${data.batch_size}"}}'
    cli = parse("fit", "", ["-c", "run.yaml", "--model.rewards", f"{{a: {reward}}}"])
    for each in (cli, parse("fit", "", ["-c", cli.saved_config()])):
        options = each.model.rewards.terms["a"].function.options
        assert (options, type(options["pin"])) == ({"pin": "007", "size": 2}, str)


def test_a_setting_that_takes_no_text_still_reads_a_string(project):
    Path("strategy.yaml").write_text("class_path: lightning.pytorch.strategies.SingleDeviceStrategy")
    Path("more.yaml").write_text(
        "model: {init_args: {lr: '1e-3', max_grad_norm: 'null', reward_weights: {b: '+2'}, lora: '{rank: 3}'}}\n"
        "trainer: {strategy: strategy.yaml}"
    )
    flags = ["--model.rewards", "b: project_code.count_a", "--trainer.max_time", "hours: 3"]
    config = parse("fit", "", ["-c", "run.yaml", "-c", "more.yaml", *flags]).config
    model = config.model.init_args
    assert (model.lr, model.max_grad_norm, model.reward_weights, list(model.rewards)) == (1e-3, None, {"b": 2}, ["b"])
    assert model.lora.rank == 3
    assert config.trainer.max_time == {"hours": 3}
    assert config.trainer.strategy.class_path.endswith("SingleDeviceStrategy")


def test_a_run_trains_saves_and_resumes_with_its_text(cli, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE", "a${b}c")
    texts = {"text": "Say \\${oc.env:HOME}", "anything": "1e3", "api_key": "\\\\${oc.env:JUDGE} \\${a}"}
    model = {"rewards": {"a": {"class_path": JUDGE, "init_args": texts}}}
    data = {"prompt_template": "### {prompt}", "chat_template_kwargs": {"a": "no"}}
    Path("text.yaml").write_text(json.dumps({"model": {"init_args": model}, "data": data}))
    cli("fit", "-c", "text.yaml", "--model.sampling.stop", "####", "--trainer.max_steps", 1)

    saved = yaml.safe_load(Path("out/config.yaml").read_text())
    assert {name: saved["data"][name] for name in data} == data
    assert saved["model"]["init_args"]["sampling"]["stop"] == "####"
    assert saved["model"]["init_args"]["rewards"]["a"]["init_args"].items() >= texts.items()
    assert torch.load("out/checkpoints/last.ckpt", weights_only=True)
    assert main(["fit", "-c", "out/config.yaml", "--ckpt_path", "last"]) == 0
    assert "changed" not in capsys.readouterr().out


@pytest.mark.parametrize("text", ["It costs ${price}", "${}^2$"])
def test_text_that_reads_as_an_interpolation_is_told_how_to_escape(cli, text):
    message = cli("fit", "--data.system_prompt", text, status=1).err
    assert message.startswith("error: data.system_prompt: ")
    assert "write `\\${`" in message
