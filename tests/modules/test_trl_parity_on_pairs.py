"""Given the same model and pairs, the loss and gradient are those of TRL's RewardTrainer and DPOTrainer."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, TrainerCallback

from tests.support.naive import assert_same_gradient, gradients
from tests.support.pairs import CHATS, TEXTS, dpo, pairs, reward_model, with_margins
from tests.support.runs import tiny, trace
from tests.support.tiny import CHATML, FEW_CHARACTERS, make_tokenizer

pytestmark = pytest.mark.slow


def implicit(rows):
    return [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]


LAYOUTS = {"texts": TEXTS, "chats": CHATS, "whole texts": implicit(TEXTS[:4]), "whole chats": implicit(CHATS)}


def trl_step(trainer, config, folder, rows, **arguments):
    """TRL's loss and gradient on all the rows."""
    from datasets import Dataset

    found = []

    class KeepGradient(TrainerCallback):
        def on_pre_optimizer_step(self, *args, model, **kwargs):
            found.append(gradients(model))

    settings = {"max_steps": 1, "per_device_train_batch_size": len(rows), "max_grad_norm": 0, "disable_dropout": True}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no"}
    args = config(output_dir=folder, report_to="none", **settings | arguments.pop("settings"))
    result = trainer(args=args, train_dataset=Dataset.from_list(rows), callbacks=[KeepGradient()], **arguments).train()
    return result.training_loss, found[0]


@pytest.mark.parametrize("pad", ["<pad>", None])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_reward_models_step_is_trls(tmp_path, layout, pad):
    from trl import RewardConfig, RewardTrainer

    rows, tokenizer = with_margins(LAYOUTS[layout]), make_tokenizer(FEW_CHARACTERS, pad_token=pad)
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_config(tiny(num_labels=1, attention_dropout=0.0).config)
    run = trace(reward_model(classifier, tokenizer=tokenizer, centering=0.2), pairs(rows))
    given = {"model": classifier, "processing_class": tokenizer, "settings": {"center_rewards_coefficient": 0.2}}
    loss, gradient = trl_step(RewardTrainer, RewardConfig, tmp_path, rows, **given)
    assert run.logged("loss") == [pytest.approx(loss, abs=1e-5)]
    # Our model lists its head first, and the classifier last.
    assert_same_gradient(run.raw_gradients[0], gradient.roll(classifier.score.weight.numel()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dpos_step_is_trls(tmp_path, layout):
    from trl import DPOConfig, DPOTrainer

    # TRL also trains on what no policy writes: the template's text after a turn's end, and a user's later messages.
    tokenizer = make_tokenizer(FEW_CHARACTERS, CHATML.replace("<|im_end|>\n", "<|im_end|>"))
    rows = LAYOUTS[layout][: 3 if "chats" in layout else None]
    run = trace(dpo(tiny(attention_dropout=0.0), tokenizer=tokenizer), pairs(rows), nudge=0.03)
    policy = run.start[0].requires_grad_()
    given = {"model": policy, "ref_model": tiny(), "processing_class": tokenizer, "settings": {"beta": 0.3}}
    loss, gradient = trl_step(DPOTrainer, DPOConfig, tmp_path, rows, **given)
    assert run.logged("loss") == [pytest.approx(loss, abs=1e-5)]
    assert_same_gradient(run.raw_gradients[0], gradient)
