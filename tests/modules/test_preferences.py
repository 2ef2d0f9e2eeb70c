"""RewardModel and DPO: their losses against naive ones, the promises, and what a reward model exports."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from lit_rl import GRPO, PPO, LitRLError, LoRA, RewardModel
from lit_rl.checkpoints import export
from lit_rl.cli import main
from lit_rl.losses import DPO, Supervised
from lit_rl.models.packing import Pack
from lit_rl.rewards import Classifier
from tests.support import families, vision
from tests.support.cli import history, write_rows
from tests.support.naive import assert_same_gradient, gradients, naive_scores
from tests.support.pairs import CHATS, TEXTS, Scored, classified, dpo, pairs, reward_model, with_margins
from tests.support.promises import assert_padding_changes_nothing, assert_same_run
from tests.support.runs import LAST, SAVING, TOKENIZER, fit, letters, make_module, tiny, trace, validate
from tests.support.tiny import FEW_CHARACTERS, make_tokenizer, save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
either = pytest.mark.parametrize("make", [reward_model, dpo])
slow = pytest.mark.slow


def text_of(row, side):
    if isinstance(row["prompt"], str):
        return (row["prompt"] + row[side]).removesuffix("<eos>") + "<eos>"
    return TOKENIZER.apply_chat_template(row["prompt"] + row[side], tokenize=False)


def assert_logged(run, loss, chosen, rejected):
    expected = {"loss": loss, "margin": (chosen - rejected).mean(), "accuracy": (chosen > rejected).float().mean()}
    assert {name: run.logged(name)[0] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, abs=1e-5
    )


@pytest.mark.parametrize("rows", [TEXTS, CHATS], ids=["texts", "chats"])
def test_a_reward_models_loss_and_gradient_are_the_naive_ones(rows):
    rows = with_margins(rows)
    run = trace(reward_model(centering=0.2), pairs(rows), nudge=0.03)
    model = run.start[0]

    def score(row, side):
        return (
            model.model(torch.tensor([TOKENIZER.encode(text_of(row, side))])).last_hidden_state[0, -1] @ model.score[0]
        )

    chosen, rejected = (torch.stack([score(row, side) for row in rows]) for side in ("chosen", "rejected"))
    margins = torch.tensor([row["margin"] for row in rows])
    loss = (-logsigmoid(chosen - rejected - margins) + 0.2 * (chosen + rejected) ** 2).mean()
    loss.backward()
    assert_logged(run, loss, chosen, rejected)
    assert_same_gradient(run.raw_gradients[0], gradients(model))


@pytest.mark.parametrize("rows", [TEXTS, CHATS], ids=["texts", "chats"])
def test_dpos_loss_and_gradient_are_the_naive_ones(rows):
    run = trace(dpo(), pairs(with_margins(rows)), nudge=0.03)
    policy, reference = run.start[0], tiny()
    ratios = [(naive_scores(policy, each)[0] - naive_scores(reference, each)[0]).sum() for each in run.episodes]
    chosen, rejected = 0.3 * torch.stack(ratios[::2]), 0.3 * torch.stack(ratios[1::2])
    loss = -logsigmoid(chosen - rejected).mean()
    loss.backward()
    assert_logged(run, loss, chosen, rejected)
    assert_same_gradient(run.raw_gradients[0], gradients(policy))


@either
def test_padding_and_the_split_change_nothing(make):
    def train(**settings):
        return trace(make(**settings), pairs(with_margins(TEXTS + CHATS)), nudge=0.03)

    usual = train()
    assert_padding_changes_nothing(train, usual)
    for split in [{"micro_batch_tokens": 1}, {"micro_batch_tokens": 30}, {"plain": True, "micro_batch_tokens": 100}]:
        assert_same_run(train(**split), usual)


def test_a_reward_model_runs_a_prompt_once_and_never_its_language_head(monkeypatch):
    packs = []
    monkeypatch.setattr(Pack, "of", lambda given, usual=Pack.of: packs.append(usual(given)) or packs[-1])
    module = reward_model(compile=False)
    module.on_train_start = lambda: packs.clear() or monkeypatch.delattr(type(module.networks.policy), "_score")
    fit(module, pairs([{"prompt": "abcdefgh", "chosen": "a", "rejected": "bb"}]), max_steps=1)
    (pack,) = packs
    assert len({place for path in pack.packed.tree.paths for place in path}) == 8 + 2 + 3


@either
def test_it_learns_and_resumes_as_the_unbroken_run(make):
    def train(steps, **settings):
        data = pairs(val=TEXTS, batch_size=2, val_batch_size=3, shuffle=True)
        return fit(make(), data, max_steps=steps, val_check_interval=3, **settings)

    whole = train(6)
    train(3, **SAVING)
    resumed = train(6, ckpt_path=LAST, **SAVING)
    assert resumed.metrics == whole.metrics[3:]
    assert resumed.evaluations[-1] == whole.evaluations[-1]
    assert whole.evaluations[-1]["val/accuracy"] == 1
    assert resumed.trainer.checkpoint_callback.best_model_score == 1


def test_a_resumed_reward_model_keeps_its_rate():
    assert (reward_model(lr=None).lr, reward_model(lr=None, lora=LoRA()).lr) == (1e-5, 1e-4)
    fit(reward_model(lr=0.03), pairs(), max_steps=1, **SAVING)
    assert fit(reward_model(lr=None), pairs(), max_steps=2, ckpt_path=LAST, **SAVING).logged("lr") == [0.03]


def test_an_object_that_became_a_reward_model_is_no_policy():
    reward_model(model := tiny()).configure_model()
    with pytest.raises(LitRLError, match="Load it afresh"):
        make_module(PPO, model).configure_model()


@either
def test_before_training_every_pair_is_a_tie(make):
    found = validate(make(), pairs(val=TEXTS))
    assert (found["val/accuracy"], found["val/margin"]) == (0.5, pytest.approx(0, abs=1e-6))
    assert "val/reward" not in found


def test_dpo_with_a_reward_validates_by_playing_the_prompts():
    run = fit(dpo(rewards=letters, sampling={"max_new_tokens": 3}), pairs(val=TEXTS), max_steps=1, val_check_interval=1)
    assert run.evaluations[0]["val/episodes"] == len(TEXTS)
    assert "val/reward" in run.evaluations[0]
    assert "train/reward" not in run.metrics[0]


def trained_and_scored(module, rows, **settings):
    run = fit(module, pairs(rows, val=rows), run=Scored(), max_steps=2, val_check_interval=2, **settings)
    assert max(run.scores) - min(run.scores) > 0.05
    return run.scores


@pytest.mark.parametrize(
    ("family", "pad", "settings"),
    [
        ("llama", "<pad>", {}),
        ("gpt2", None, {}),
        pytest.param("llama", "<eos>", {"lora": LoRA(rank=2)}, marks=slow),
        pytest.param("llama", "<pad>", {"lora": LoRA(rank=2, base_dtype="nf4")}, marks=slow),
        pytest.param("gemma2", "<|im_end|>", {"plain": True}, marks=slow),
    ],
)
def test_classifier_scores_the_export_as_it_was_trained(family, pad, settings):
    name = save_model("base", family, make_tokenizer(FEW_CHARACTERS, pad_token=pad))
    module, rows = reward_model(name, tokenizer=None, **settings), TEXTS + CHATS
    expected = pytest.approx(trained_and_scored(module, rows, **SAVING), abs=1e-5)
    module.save_pretrained("saved")
    export(LAST, "exported")
    assert classified("saved", rows) == expected
    assert classified("exported", rows) == expected

    tokenizer, model = AutoTokenizer.from_pretrained("exported"), AutoModelForSequenceClassification.from_pretrained
    batch = tokenizer([text_of(row, side) for row in rows for side in ("chosen", "rejected")], padding=True)
    assert model("exported")(**batch.convert_to_tensors("pt")).logits[:, 0].tolist() == expected


@slow
@pytest.mark.parametrize("family", ["Qwen3-MoE", "Gemma 3", "Qwen3.5", "gpt-oss", "Phi-3 and Phi-4"])
def test_other_families_export_alike(family):
    module = reward_model(families.save_model("base", family, TOKENIZER), tokenizer=None, lr=3e-3)
    expected = trained_and_scored(module, TEXTS, **SAVING)
    export(LAST, "exported")
    assert classified("exported", TEXTS) == pytest.approx(expected, abs=1e-5)


@slow
@pytest.mark.parametrize("start", ["classifier", "adapter"])
def test_an_adapter_trains_on_from_a_reward_model(start):
    classifier = AutoModelForSequenceClassification.from_pretrained(save_model("base"), num_labels=1)
    classifier.save_pretrained("classifier")
    get_peft_model(classifier, LoraConfig(task_type="SEQ_CLS", r=2)).save_pretrained("adapter")
    expected = trained_and_scored(reward_model(start, lora=LoRA(rank=2)), TEXTS, **SAVING)
    export(LAST, "exported")
    assert classified("exported", TEXTS) == pytest.approx(expected, abs=1e-5)


@slow
def test_pictures_reach_dpo_and_a_reward_model_refuses_them():
    rows = [row | {"image": vision.make_image(seed)} for seed, row in enumerate(TEXTS[:2])]
    name = vision.save_model("base", "Gemma 3")
    run = fit(dpo(name, tokenizer=None), pairs(rows), max_steps=2)
    assert all(episode.pictures for episode in run.episodes)
    assert run.logged("margin")[1] > 0
    with pytest.raises(LitRLError, match="reads text only"):
        fit(reward_model(name, tokenizer=None), pairs(rows))


@pytest.mark.parametrize("as_chat", [False, pytest.param(True, marks=slow)])
def test_a_played_episode_is_rewarded_as_the_pair_that_it_makes(as_chat):
    module = reward_model()
    fit(module, pairs(), max_steps=2)
    module.save_pretrained("saved")
    ppo = make_module(PPO, rewards=Classifier("saved"), critic="saved", group_size=2)
    episodes = fit(ppo, pairs(as_chat=as_chat), max_steps=1).episodes
    rows = [{"prompt": each.prompt, "chosen": each.steps[0].action, "rejected": "hhhhhh"} for each in episodes]
    run = fit(reward_model("saved", lr=0.0), pairs(val=rows), run=Scored(), max_steps=1, val_check_interval=1)
    assert run.scores[::2] == pytest.approx([episode.score for episode in episodes], abs=1e-5)
    assert {episode.truncated for episode in episodes} == {True, False}


@pytest.mark.parametrize("named", [pytest.param(True, marks=slow), False])
def test_a_checkpoint_gives_the_module_back(named):
    module = reward_model(save_model("base", tokenizer=TOKENIZER) if named else None, centering=0.1)
    run = fit(module, pairs(val=TEXTS), max_steps=1, val_check_interval=1, **SAVING)
    assert validate(RewardModel.load_from_checkpoint(LAST), pairs(val=TEXTS)) == pytest.approx(run.evaluations[0])


@slow
@pytest.mark.usefixtures("command_line")
def test_the_command_line_fits_validates_exports_and_reports(capsys):
    write_rows("pairs.jsonl", TEXTS)
    model = {"class_path": "lit_rl.RewardModel", "init_args": {"model": save_model("base"), "lr": 1e-2}}
    data = {"train": "pairs.jsonl", "val": "pairs.jsonl", "batch_size": 5}
    trainer = {"max_steps": 4, "val_check_interval": 2, "default_root_dir": "run"}
    Path("run.yaml").write_text(yaml.safe_dump({"model": model, "data": data, "trainer": trainer}))
    assert main(["fit", "-c", "run.yaml"]) == 0
    assert "validation at step 4: accuracy 1.000" in capsys.readouterr().out
    assert [row["val/accuracy"] for row in history("run") if "val/accuracy" in row][::2] == [0.5, 1]
    assert main(["export", "run", "out", "--ckpt_path", "best"]) == main(["report", "run"]) == 0
    for source in (["--ckpt_path", "best"], ["--model.model", "out"]):
        assert main(["validate", "-c", "run/config.yaml", "--output", "scored.jsonl", *source]) == 0
        printed = capsys.readouterr().out
        assert ["val/accuracy", "1.000"] in map(str.split, printed.splitlines())
        assert "no scored episode" not in printed
        assert "(the pair's chosen side)" in printed
        lines = map(json.loads, Path("scored.jsonl").read_text().splitlines())
        written = [episode["reward"] for line in lines for episode in line["episodes"]]
        assert written == pytest.approx(classified("out", TEXTS), abs=1e-4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fit(reward_model(tiny("t5")), pairs()), "no sequence classifier"),
        (lambda: fit(PPO(tiny(), tokenizer=TOKENIZER, losses=[DPO()]), pairs()), "Use GRPO instead of PPO"),
        (lambda: GRPO("absent", losses=[DPO(), Supervised()]), "DPO and Supervised each read the training rows"),
        (lambda: reward_model().generate(["a"]), "writes no text"),
        (lambda: reward_model(lora=LoRA()).save_pretrained("out", adapter=True), "written whole"),
        (lambda: DPO(beta=0), "beta must be above 0"),
    ],
)
def test_a_mistake_is_refused(attempt, message):
    with pytest.raises(LitRLError, match=message):
        attempt()
