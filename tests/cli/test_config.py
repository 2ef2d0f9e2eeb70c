import re
from argparse import SUPPRESS
from pathlib import Path

import pytest
import yaml
from torch.nn import Module
from torchmetrics import Metric

from lit_rl import GRPO, PPO, RewardModel, callbacks
from lit_rl.cli import build_parser, main
from lit_rl.cli.parsing import Parser
from lit_rl.cli.training import CLI
from lit_rl.runs.metrics import read_history
from tests.support.cli import write_rows
from tests.support.processes import ROOT
from tests.support.tiny import save_model

SHIPPED = sorted([*ROOT.glob("configs/**/*.yaml"), *ROOT.glob("callbacks/*.yaml")])


def build(*arguments, command="fit"):
    return CLI(command, "", ["-c", "run.yaml", *arguments])


@pytest.fixture
def importable(project, monkeypatch):
    monkeypatch.syspath_prepend(project)


@pytest.mark.usefixtures("importable")
def test_presets_stack_and_overrides_keep_their_siblings():
    Path("preset.yaml").write_text(
        "model: {init_args: {sampling: {top_k: 3}}}\ndata: {batch_size: '${model.init_args.group_size}'}"
    )
    stacked = ["-c", "preset.yaml", "-c", f"{ROOT}/callbacks/fixed_kl.yaml", "-c", f"{ROOT}/callbacks/summary.yaml"]
    cli = build(*stacked, "--model.lr", "2e-5", "--model.sampling.max_new_tokens", "8", "--model.group_size", "5")

    assert (cli.model.sampling.max_new_tokens, cli.model.sampling.temperature, cli.model.sampling.top_k) == (8, 0.9, 3)
    assert cli.config.model.init_args.lr == 2e-5
    assert cli.datamodule.batch_size == 5  # the interpolation follows the override
    kinds = [type(callback) for callback in cli.trainer.callbacks]
    assert kinds.count(callbacks.FixedKLController) == kinds.count(callbacks.Summary) == 1


@pytest.mark.usefixtures("importable")
@pytest.mark.parametrize(("preset", "names"), [("rewards.b: %s", ["a", "b"]), ("rewards: {b: %s}", ["b"])])
def test_a_dotted_key_adds_a_reward_and_a_dict_replaces_them(preset, names):
    reward = "{class_path: lit_rl.rewards.SoftLengthPenalty, init_args: {max_tokens: '${data.batch_size}', ramp: 1}}"
    Path("preset.yaml").write_text(f"model: {{init_args: {{{preset % reward}}}}}")
    terms = build("-c", "preset.yaml", "--data.batch_size", "9").model.rewards.terms
    assert list(terms) == names
    assert terms["b"].function.max_tokens == 9


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(ROOT)))
@pytest.mark.usefixtures("project")
def test_every_shipped_file_parses_and_survives_saving(path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(CLI, "instantiate_trainer", lambda self: None)  # a preset may ask for GPUs
    if path.stem == "rlhf":  # Its reward reads the config of the model that an earlier step exports.
        save_model("runs/rlhf/reward-model", num_labels=1)
    complete = "class_path" in yaml.safe_load(path.read_text()).get("model", {})
    base = [] if complete else ["-c", f"{ROOT}/configs/grpo.yaml"]
    cli = CLI("fit", "", [*base, "-c", str(path)])
    assert isinstance(cli.model, GRPO | PPO | RewardModel)
    saved = cli.saved_config()
    cli.config = cli.parser.parse_string(saved)
    assert cli.saved_config() == saved


def without_help(parser):
    return [action.dest for action in parser._actions if not (action.help or "").strip() and action.help != SUPPRESS]


@pytest.mark.usefixtures("importable")
def test_every_argument_has_help():
    assert without_help(build(command="predict").parser) == []
    for subparser in build_parser()._subparsers._group_actions[0].choices.values():
        assert without_help(subparser) == []
    for kind in (GRPO, PPO, *(getattr(callbacks, name) for name in callbacks.__all__)):
        parser = Parser()
        parser.add_class_arguments(kind)
        assert without_help(parser) == [], kind


HELP = {
    "--help": ["--data.batch_size (default: 8) Prompts in", "--trainer.log_every_n_steps (default: 1)", "Health, "],
    "--model.help GRPO": ["--model.policy (required)", "RLOO, ", "exact_match", "constant, linear", "rank, alpha"],
    "--model.help PPO": ["--model.critic (default: null) A separate", "samplers: VLLM, LocalSampler, VLLMServer."],
    "--model.help GRPO --model.objective.help Clipped": ["--model.objective."],
    "--trainer.callbacks.help Checkpoints": ["--trainer.callbacks.keep_last (default: 2)", "None keeps all."],
}


@pytest.mark.parametrize("arguments", HELP)
def test_help_shows_the_settings_and_only_our_own_choices(cli, capsys, monkeypatch, arguments):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit) as exit:
        cli("fit", *arguments.split())
    out = capsys.readouterr().out
    assert exit.value.code == 0
    assert [words for words in HELP[arguments] if words not in " ".join(out.split())] == []
    assert not re.search(
        r"torch\.(nn|optim)\.|torchmetrics\.[a-z]+\.|lightning\.pytorch\.|Union\[|\| null|\[--model", out
    )
    assert len(out.splitlines()) < 220


def test_help_offers_our_metrics_for_a_metric_but_not_for_any_module():
    parser = Parser()
    parser.add_argument("--metrics", type=dict[str, Metric] | None)
    parser.add_argument("--policy", type=Module)
    metrics, _, policy = parser.format_help().partition("--policy")
    assert "MaskedEntropy" in metrics
    assert "Accuracy" not in metrics
    assert policy.split() == ["(default:", "null)"]


MISTAKES = [
    (["--model.group_sise", "4"], "Did you mean 'group_size'?"),
    (["--model.val_sampling.top_kk", "4"], "model.val_sampling: There is no setting 'top_kk'. Did you mean 'top_k'?"),
    (["--trainer.max_step", "4"], "Did you mean 'trainer.max_steps'?"),
    (["--lr", "1e-5"], "Did you mean 'model.lr'?"),
    (
        ["-c", "{limits: {max_turns: 3}}"],
        "'model.limits.max_turns'? In a config, that goes under the model's init_args",
    ),
    (["-c", "{data: {batchsize: 3}}"], "Did you mean 'data.batch_size'?"),
    (["--model.lr", "fast"], "model.lr: Expected float, not fast."),
    (["--model", "lit_rl.GPRO"], "Did you mean 'GRPO'?"),
    (["--model.rewards", "project_code.count"], "Did you mean 'count_a'?"),
    (["--model.rewards", "{a: absent.count}"], "No module named 'absent'"),
    (["--trainer.accelerator", "abacus"], "abacus"),
    (["-c", "absent.yaml"], "absent.yaml"),
    (["run.yaml"], "-c run.yaml"),
    (["--trainer.val_check_interval", "0"], "at least 1"),
    (["--data.train", "${absent}"], "'absent' not found"),
    (["--ckpt_path", "absent.ckpt"], "no checkpoint at absent.ckpt"),
    (["--data.train", "absent.jsonl"], "absent.jsonl"),
    (["--data.prompt_column", "question"], "question"),
    (["--model.policy", "./absent/model/folder"], "absent/model/folder"),
    (["--model.group_size", "1"], "group_size"),
    (["--model.sampling.temperature", "0"], "temperature"),
    (["--model.sampling.max_new_tokens", "512"], "max_new_tokens"),
]


@pytest.mark.parametrize(("arguments", "expected"), MISTAKES, ids=[" ".join(arguments) for arguments, _ in MISTAKES])
def test_a_mistake_ends_in_a_short_message_and_leaves_no_run(cli, arguments, expected):
    message = cli("fit", *arguments, status=1).err
    assert message.startswith("error: ")
    assert expected in message
    assert len(message.splitlines()) <= 2
    assert not Path("out").exists()


def test_broken_yaml_names_the_file_and_the_line(cli):
    Path("broken.yaml").write_text("trainer:\n  max_steps: [1")
    message = cli("fit", "-c", "broken.yaml", status=1).err
    assert "broken.yaml, line 2" in message
    assert "Traceback" not in message


def test_an_empty_config_is_named(cli):
    Path("empty.yaml").write_text("# to do\n")
    assert "empty.yaml holds no settings" in cli("fit", "-c", "empty.yaml", status=1).err


def test_a_failing_reward_shows_only_the_users_frames(cli):
    message = cli("fit", "--model.rewards", "project_code.broken", status=1).err
    assert "return [1 / 0]" in message
    assert message.count('File "') == 1
    assert not Path("out").exists()


def test_the_gsm8k_config_trains_on_a_file_as_gsm8k_writes_it(project, policy):
    rows = [{"question": "a " * count, "answer": f"So 1 + 1 = <<1+1=2>>2.\n#### {count}"} for count in range(1, 70)]
    write_rows("gsm.jsonl", rows)
    small = [f"--model.policy={policy}", "--model.sampling.max_new_tokens=4", "--trainer.max_steps=1"]
    assert main(["fit", "-c", f"{ROOT}/configs/gsm8k.yaml", "--data.train=gsm.jsonl", *small]) == 0
    last = read_history(Path("runs/gsm8k"))[1]
    assert (last["train/episodes"], last["val/episodes"], last["train/rewards/correct"]) == (32, 64, 0)
