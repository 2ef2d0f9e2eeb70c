"""Each preset in configs/, stacked on the demo as the command line does it."""

from statistics import fmean

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.cli.training import CLI
from tests.support.processes import ROOT
from tests.support.promises import assert_padding_changes_nothing, assert_same_run, assert_what_is_sampled_is_scored
from tests.support.runs import ROWS, TOKENIZER, trace
from tests.support.tiny import make_model

PRESETS = ["dapo", "dr_grpo", "gspo", "cispo", "dppo", "rloo", "reinforce_pp", "maxrl"]


def starts_with_a_or_b(completions):
    return [float(text.startswith(("a", "b"))) for text in completions]


def load(*arguments):
    """A function that trains a tiny model on a toy task, with every other setting as these arguments leave it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0")  # so that what the CLI sets is undone
        patch.syspath_prepend(ROOT)
        demo = ["-c", f"{ROOT}/configs/grpo.yaml", "--model.sampling.max_new_tokens", "3"]
        patch.setattr(CLI, "instantiate_classes", lambda self: None)
        cli = CLI("fit", "", [*demo, *arguments])
        patch.setattr(GRPO, "__init__", lambda self, **settings: parsed.update(settings))
        parsed = {}
        cli.parser.instantiate(cli.config)

    def train(steps=1, callbacks=(), options=None, **settings):
        toy = {"policy": make_model("llama", TOKENIZER), "tokenizer": TOKENIZER, "rewards": starts_with_a_or_b}
        module = GRPO(**parsed | toy | {"lr": 5e-3, "lr_schedule": "constant", "seed": 0} | settings)
        data = RLDataModule(train=ROWS * 2, batch_size=cli.config.data.batch_size)
        return trace(module, data, *callbacks, max_steps=steps, **options or {})

    return train


@pytest.fixture(scope="module", params=PRESETS)
def train(request):
    return load("-c", f"{ROOT}/configs/{request.param}.yaml")


def test_it_teaches_a_toy_task(train):
    run = train(16)
    assert run.logged("episodes") == [32] * 16
    assert run.logged("reward")[0] < 0.4
    assert fmean(run.logged("reward")[-2:]) > 0.8


def test_it_keeps_the_first_three_promises(train):
    def step(**settings):
        return train(options={"nudge": 0.03}, optimizer=torch.optim.SGD, **settings)

    usual = step()
    assert_padding_changes_nothing(step, usual)
    assert_what_is_sampled_is_scored(usual)
    assert_same_run(step(plain=True, micro_batch_tokens=60, cache_gb=1e-4), usual)


def test_it_resumes_bit_for_bit(train, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = train(2, [saver], {"enable_checkpointing": True, "default_root_dir": tmp_path})
    resumed = train(2, options={"ckpt_path": tmp_path / "step=1.ckpt"})
    assert resumed.tokens == unbroken.tokens[32:]
    assert torch.equal(resumed.weights[-1], unbroken.weights[-1])


def test_a_users_own_choices_plug_in_by_class_path():
    choices = ["--model.objective", "examples.custom_objective.Lenient", "--model.objective.negative_weight", "0"]
    run = load(*choices, "--model.advantage", "examples.custom_advantage.GroupRank")()
    (rollout,) = run.rollouts
    scores = rollout.scores.view(4, 8)
    assert torch.allclose(rollout.advantages[:, 0], (scores - scores.mean(dim=1, keepdim=True)).flatten())
    losses = -rollout.advantages.clamp(min=0) * rollout.sampler_logprobs
    assert run.logged("loss") == [pytest.approx(losses[rollout.mask].mean().item(), rel=1e-4)]


@pytest.mark.parametrize("preset", ["dr_grpo", "rloo"])
@pytest.mark.usefixtures("command_line")
def test_a_fixed_length_follows_the_turns_also_where_that_is_the_default(preset, monkeypatch):
    def length(*arguments):
        given = ["--model", "GRPO", "--model.policy", "unread", "-c", f"{ROOT}/configs/{preset}.yaml", *arguments]
        return CLI("fit", "", given).config.model.init_args.aggregation.init_args.length

    monkeypatch.setattr(CLI, "instantiate_classes", lambda self: None)
    assert (length(), length("--model.sampling.max_new_tokens", "3")) == (Sampling.max_new_tokens, 3)
