"""What a Lightning user does without thinking."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.core.hooks import CheckpointHooks, DataHooks, ModelHooks
from lightning.pytorch.profilers import SimpleProfiler
from peft import IA3Config, LoraConfig
from torch.optim import SGD, lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM

from lit_rl import GRPO, PPO, LitRLError, LitRLWarning, LoRA, RLDataModule, Sampling
from lit_rl.checkpoints import export
from tests.support.parts import History
from tests.support.runs import (
    PROMPTS,
    SAVING,
    TOKENIZER,
    assert_same,
    fit,
    logits,
    make_data,
    make_module,
    make_trainer,
    tiny,
)
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_a_subclass_may_override_every_ordinary_hook_without_super(algorithm):
    hooks = {name for base in (ModelHooks, DataHooks, CheckpointHooks) for name in vars(base) if name.startswith("on_")}
    hooks = {name for name in hooks if "transfer" not in name} | {"setup", "teardown", "configure_callbacks"}
    called = set()
    body = {name: lambda self, *_, name=name, **__: called.add(name) for name in hooks}
    silent = type("Silent", (algorithm,), body)

    def run(kind, steps, **options):
        module = make_module(kind, max_grad_norm=0.1)
        return fit(module, make_data(validate=True), max_steps=steps, val_check_interval=1, **options)

    assert_same(run(silent, 1, **SAVING), run(algorithm, 1), tolerance=0)
    assert run(silent, 2, ckpt_path="last", **SAVING).metrics == run(algorithm, 2).metrics[1:]
    assert {"on_save_checkpoint", "on_load_checkpoint", "on_before_optimizer_step", "on_validation_epoch_end"} < called
    export("checkpoints/last.ckpt", "model")


def test_its_hook_sees_gradients_before_clipping():
    class Watching(GRPO):
        def on_before_optimizer_step(self, optimizer):
            norms.append(torch.nn.utils.get_total_norm([weight.grad for weight in self.parameters()]).item())

    norms = []
    assert fit(make_module(Watching, max_grad_norm=0.01)).logged("grad_norm") == pytest.approx(norms)
    assert min(norms) > 0.01


def test_configure_model_is_the_hook_that_needs_super():
    with pytest.raises(LitRLError, match=r"super\(\).configure_model"):
        fit(make_module(type("Empty", (GRPO,), {"configure_model": lambda self: None})))


def with_optimizer(make):
    return type("Own", (GRPO,), {"configure_optimizers": lambda self: make(SGD(self.parameters(), lr=0.4))})


def halving(interval):
    return lambda sgd: {
        "optimizer": sgd,
        "lr_scheduler": {"scheduler": lr_scheduler.StepLR(sgd, 1, 0.5), "interval": interval},
    }


@pytest.mark.parametrize(
    ("make", "settings", "rates"),
    [
        (lambda sgd: sgd, {"lora": LoRA(rank=2)}, [0.4] * 4),
        (lambda sgd: sgd, {"warmup_steps": 1}, [0.2, 0.4, 0.4, 0.4]),
        (halving("step"), {"epochs": 2}, [0.4, 0.2, 0.1, 0.05]),
        (halving("epoch"), {}, [0.4, 0.4, 0.2, 0.2]),
    ],
    ids=["alone", "warmed up", "by step", "by epoch"],
)
def test_an_optimizer_and_a_scheduler_of_ones_own_keep_their_rates_through_a_resume(make, settings, rates):
    def run(steps, **options):
        return fit(make_module(with_optimizer(make), **settings), max_steps=steps, **options)

    unbroken = run(4)
    assert unbroken.logged("lr") == pytest.approx(rates)
    run(2, **SAVING)
    assert run(4, ckpt_path="last", **SAVING).metrics == unbroken.metrics[2:]


def test_a_rate_that_a_hook_sets_stands_and_lr_overrides_a_factorys():
    module = make_module(lr=0.3, optimizer=lambda groups: SGD([w for group in groups for w in group["params"]], 0.01))
    module.on_train_batch_end = lambda *_: module.trainer.optimizers[0].param_groups[0].update(lr=0.2)
    assert fit(module).logged("lr") == [0.3, 0.2, 0.2]


def test_two_things_that_would_move_the_rate_are_refused():
    with pytest.raises(LitRLError, match="would both set the rate"):
        fit(make_module(with_optimizer(halving("step")), warmup_steps=2))
    module = make_module(with_optimizer(halving("step")))
    module.on_train_batch_end = lambda *_: module.lr_schedulers().step()
    with pytest.raises(LitRLError, match="Remove that call"):
        fit(module)


def test_a_decay_takes_its_length_from_max_epochs():
    for max_steps in (-1, 100):
        record = fit(make_module(lr=0.04, lr_schedule="linear"), max_steps=max_steps, max_epochs=2)
        assert record.logged("lr") == pytest.approx([0.04, 0.03, 0.02, 0.01])
    with pytest.raises(LitRLError, match="max_steps or max_epochs"):
        fit(make_module(lr_schedule="linear"), max_steps=-1)


def test_what_a_hook_logs_has_its_rollouts_step_and_its_batchs_size():
    class Logging(GRPO):
        def on_train_batch_end(self, outputs, *_):
            self.log("mine", outputs["metrics"]["train/reward"])

        def on_validation_batch_end(self, outputs, *_):
            self.log("mine_val", outputs["rollout"].scores.mean())

    logger = History()
    for steps in (2, 3):
        data = make_data(validate=True, val_batch_size=4)
        fit(
            make_module(Logging), data, max_steps=steps, logger=logger, val_check_interval=1, ckpt_path="last", **SAVING
        )
    assert [step for step, _ in logger.points["mine"]] == [1, 2, 3]
    for mine, ours in (("mine", "train/reward"), ("mine_val", "val/reward")):
        assert [(step, x.expected) for step, x in logger.points[mine]] == logger.points[ours]
    assert (logger.settings["lr"], logger.settings["group_size"]) == (1e-3, 4)


@pytest.mark.parametrize(("overfit", "period"), [(1, 1), (2, 2), (0.5, 1)])
def test_overfit_batches_repeats_the_first_batches(overfit, period):
    record = fit(make_module(), make_data(PROMPTS[:4], batch_size=2), max_steps=4, overfit_batches=overfit)
    prompts = [[prompt for prompt, _ in samples[::4]] for samples in record.samples]
    assert prompts == [PROMPTS[:2], PROMPTS[2:4]][:period] * (4 // period)


CHATS = [[{"role": "user", "content": "ab"}], [{"role": "system", "content": "c"}, {"role": "user", "content": "d"}]]
ROWS = [{"prompt": prompt, "bonus": place, "tags": ["x"] * place} for place, prompt in enumerate(CHATS * 2)]


@pytest.mark.parametrize(
    "collate",
    [None, list, lambda rows: {key: [row[key] for row in rows] for key in rows[0]}],
    ids=["torch's", "rows", "columns"],
)
def test_a_dataloader_of_rows_trains_as_the_datamodule_does(collate):
    def reward(completion_ids, bonus, tags):
        return [sum(ids) / 10 + more + len(each) for ids, more, each in zip(completion_ids, bonus, tags, strict=True)]

    found = fit(make_module(rewards=reward), DataLoader(ROWS, 2, collate_fn=collate))
    assert_same(found, fit(make_module(rewards=reward), RLDataModule(ROWS, batch_size=2, shuffle=False)), tolerance=0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PROMPTS, "with a batch_size"),
        ([{"prompt": "ab"}, {"prompt": "c"}], "list of rows for a list of loaders"),
        (DataLoader(ROWS, None), "with a batch_size"),
        ([DataLoader(ROWS), DataLoader(ROWS)], "from one loader"),
        (DataLoader(ROWS, sampler=DistributedSampler(ROWS, 2, 0)), "DistributedSampler"),
        (DataLoader([{"question": "ab"}]), "prompt"),
    ],
)
def test_a_loader_that_would_train_on_something_else_is_refused(data, message):
    with pytest.raises(LitRLError, match=message):
        fit(make_module(), data)


@pytest.mark.parametrize("named", [True, False])
def test_several_validation_loaders_are_logged_apart_and_together(named):
    def validate(loaders):
        make_trainer().validate(module := make_module(val_samples=2), loaders, verbose=False)
        return module.last_evaluation

    sets = {"short": DataLoader(PROMPTS[:2], 1), "long": DataLoader(PROMPTS[2:], 2)}
    found, alone = validate(sets if named else list(sets.values())), list(map(validate, sets.values()))
    for name, expected in zip(sets if named else range(2), alone, strict=True):
        assert {key: found[key.replace("val/", f"val/{name}/", 1)] for key in expected} == expected
    assert found["val/episodes"] == 10
    assert found["val/reward"] == pytest.approx((4 * alone[0]["val/reward"] + 6 * alone[1]["val/reward"]) / 10)
    batches = make_trainer().predict(make_module(), list(sets.values()))
    assert [episode.prompt for loader in batches for batch in loader for episode in batch] == PROMPTS


def test_settings_may_be_dicts():
    found = fit(make_module(lora={"rank": 4}, sampling={"max_new_tokens": 3}), max_steps=1)
    assert_same(found, fit(make_module(lora=LoRA(rank=4), sampling=Sampling(3)), max_steps=1), tolerance=0)
    with pytest.raises(LitRLError, match=r"lora takes the settings of lit_rl\.LoRA.*'r'"):
        make_module(lora={"r": 4})


def test_all_of_a_peft_config_counts_up_to_the_export():
    config = LoraConfig(r=2, target_modules=["q_proj", "up_proj"], rank_pattern={"up_proj": 3}, use_rslora=True)
    module = make_module(policy=save_model("base", "llama", TOKENIZER), lora=config, lr=1e-2)
    (gradients,) = fit(module, max_steps=1, **SAVING).gradients
    assert {(name.split(".")[-4], len(x)) for name, x in gradients.items() if "lora_A" in name} == {
        ("q_proj", 2),
        ("up_proj", 3),
    }
    export("checkpoints/last.ckpt", "model")
    expected = logits(module.networks.policy.model)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("model")), expected, atol=1e-4, rtol=0)
    assert torch.equal(logits(GRPO.load_from_checkpoint("checkpoints/last.ckpt").networks.policy.model), expected)
    assert config.task_type is None

    with pytest.warns(LitRLWarning, match="lora_dropout has no effect"):
        make_module(lora=LoraConfig(lora_dropout=0.1))
    for other in (IA3Config(), LoraConfig(init_lora_weights="pissa")):
        with pytest.raises(LitRLError, match=r"not its IA3Config|rewrites the base"):
            make_module(lora=other)


def test_it_generates_what_transformers_does_before_during_and_after_a_run():
    def naive(prompt):
        text = (
            prompt
            if isinstance(prompt, str)
            else TOKENIZER.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        )
        ids = TOKENIZER(text, return_tensors="pt").input_ids
        options = {
            "max_new_tokens": 5,
            "do_sample": False,
            "eos_token_id": [1, 4],
            "attention_mask": torch.ones_like(ids),
        }
        return TOKENIZER.decode(policy.generate(ids, **options)[0, ids.shape[1] :], skip_special_tokens=True)

    def check(*_):
        replies.append(module.generate(prompts))
        assert replies[-1] == list(map(naive, prompts))

    policy, prompts, replies = tiny(), ["cde f", *CHATS], []
    module = make_module(policy=policy, lr=0.05)
    module.on_train_batch_end = check
    check()
    assert_same(fit(module, max_steps=2), fit(make_module(lr=0.05), max_steps=2), tolerance=0)
    check()
    assert replies[0] != replies[-1]
    assert module.generate(prompts, Sampling(20)) != module.generate(prompts, Sampling(20))
    with pytest.raises(LitRLError, match="Put one in a list"):
        module.generate(CHATS[0])


def test_phases_show_in_the_profiler():
    fit(make_module(), max_steps=2, profiler=(profiler := SimpleProfiler()))
    assert [
        len(profiler.recorded_durations[f"[lit_rl]{name}"]) for name in ("sample", "reward", "score", "update")
    ] == [2] * 4


@pytest.mark.parametrize("fails", [False, True])
def test_warning_filters_end_with_the_run_and_the_users_own_stay(fails):
    def reward(completions):
        warnings.filterwarnings("ignore", "the user's")
        return [1 / (not fails)] * len(completions)

    fit(make_module(), max_steps=1)  # libraries add filters as they are first imported
    before = list(warnings.filters)
    with pytest.raises(LitRLError) if fails else nullcontext():
        fit(make_module(rewards=reward), max_steps=1)
    assert [entry[1].pattern for entry in warnings.filters if entry not in before] == ["the user's"]
    assert not [
        entry for entry in before if entry[1] and ("eval mode" in entry[1].pattern or "Loader" in entry[1].pattern)
    ]


def test_the_settings_that_callbacks_change_are_attributes():
    module = make_module(lr=0.01)
    module.on_train_batch_end = lambda *_: setattr(module, "lr", module.lr / 2)
    module.group_size = 2
    record = fit(module, max_steps=2)
    assert (record.logged("lr"), record.logged("episodes")) == ([0.01, 0.005], [6, 6])
