"""Distillation and Supervised, which train without a reward."""

import shutil
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from lit_rl import GRPO, PPO, LitRLError, RLDataModule, Sampling
from lit_rl.advantages import ReinforcePlusPlus
from lit_rl.callbacks import EpisodeLog, Health
from lit_rl.checkpoints import export
from lit_rl.data import DataSource
from lit_rl.envs import Agent, Tools
from lit_rl.losses import Distillation, MicroBatch, Supervised
from lit_rl.models.origin import ModelOrigin
from lit_rl.modules.sizing import Sizing
from lit_rl.ranks import Ranks
from lit_rl.runs import journal
from lit_rl.samplers import LocalSampler
from lit_rl.types import Rollout
from tests.support.client import ask
from tests.support.naive import assert_same_gradient, gradients, naive_scores
from tests.support.replay import make_episode
from tests.support.runs import ROWS, TOKENIZER, letters, make_trainer, simple_module, trace, validate
from tests.support.sampling import Echo, count_fed
from tests.support.templates import assistant, user
from tests.support.tiny import FEW_CHARACTERS, make_model, make_tokenizer, save_model

pytestmark = pytest.mark.filterwarnings(
    "error:Health check", "error:The rewards train nothing", "error:.*another teacher"
)

ASCII = make_tokenizer()
TEACHER = make_model("gpt2", TOKENIZER, seed=1)


def student(teacher=TEACHER, **settings):
    return simple_module(**{"losses": [Distillation(teacher)], "rewards": None, "group_size": 1} | settings)


def gaps(policy, episodes, teacher=TEACHER, temperature=1.0):
    ours, theirs = (
        torch.cat([naive_scores(model, episode, temperature)[0] for episode in episodes]) for model in (policy, teacher)
    )
    return ours, (ours - theirs).detach()


class Silent(Echo):
    def step(self, text):
        return type(result := super().step(text))(result.observation, done=result.done)


def unjudged(row, base_url, api_key):
    ask(base_url, api_key, [{"role": "user", "content": row["prompt"]}])


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch_tokens": 1},
        {"group_size": 2, "sampling": Sampling(6, temperature=0.7)},
        {"environment": Silent, "micro_batch_tokens": 20},
        {"environment": Agent(unjudged)},
    ],
    ids=["turns", "tempered", "episodes", "agent"],
)
def test_distillation_alone_trains_as_a_loop_over_episodes_would(settings):
    run = trace(student(**settings))
    logprobs, gap = gaps(run.start[0], run.episodes, temperature=run.module.sampling.temperature)
    (gap * logprobs).mean().backward()
    assert_same_gradient(run.raw_gradients[0], gradients(run.start[0]))
    assert run.logged("loss") == run.logged("losses/distillation") == [pytest.approx(gap.mean().item(), abs=1e-4)]
    assert (run.logged("unscored"), run.logged("episodes")) == ([0], [len(run.episodes)])
    assert run.module.networks.reference is None


def test_distillation_adds_to_the_rewards_gradient_and_leaves_a_failed_reward_out():
    def partly(prompts, completions):
        return [None if prompt == "f" else score for prompt, score in zip(prompts, letters(completions), strict=True)]

    both, alone = (trace(simple_module(rewards=partly, losses=terms)) for terms in ([Distillation(TEACHER, 0.3)], []))
    logprobs, gap = gaps(both.start[0], [episode for episode in both.episodes if episode.prompt != "f"])
    (0.3 * gap * logprobs).mean().backward()
    assert_same_gradient(both.raw_gradients[0] - alone.raw_gradients[0], gradients(both.start[0]))
    assert both.logged("unscored") == [0.25]


@pytest.mark.parametrize("where", ["environment", "source"])
def test_rewards_that_groups_of_one_would_waste_are_told_of(where):
    module = student(environment=Echo if where == "environment" else None)
    data = RLDataModule({"own": DataSource(ROWS, rewards=letters)}, batch_size=4) if where == "source" else None
    with pytest.warns(match="The rewards train nothing.*raise group_size"):
        trace(module, data, max_steps=2)


def test_a_source_without_rewards_has_no_part_in_the_advantages():
    data = RLDataModule({"scored": DataSource(ROWS, rewards=letters), "taught": DataSource(ROWS)}, batch_size=4)
    (rollout,) = trace(student(advantage=ReinforcePlusPlus(), group_size=4), data).rollouts
    scored = torch.tensor([episode.sample.source == "scored" for episode in rollout.episodes])
    returns = torch.tensor([each.score for each in rollout.episodes if each.score is not None for _ in each.action_ids])
    found = rollout.advantages[scored][rollout.mask[scored]]
    torch.testing.assert_close(found, (returns - returns.mean()) / returns.std(), atol=1e-4, rtol=0)
    assert rollout.mask[~scored].any()
    assert not rollout.advantages[~scored].any()


def test_episodes_without_a_reward_are_saved_with_their_kl_and_no_advantage(tmp_path):
    trace(student(kl_coef=0.1, reference=TEACHER), None, EpisodeLog(folder=tmp_path))
    tokens = next(journal.read(tmp_path / "episodes.jsonl"))["turns"][0]["tokens"]
    assert any(tokens["kl"])
    assert "advantage" not in tokens


def test_in_expectation_it_is_the_kl_and_has_its_gradient_even_after_an_update():
    old, logits, teacher = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)).log_softmax(dim=1)[..., None]
    logprobs = logits.requires_grad_().log_softmax(dim=0)
    rollout = Rollout.from_episodes([make_episode("a")] * 5)  # one for each token that could be drawn
    rollout = rollout.with_flat(old_logprobs=old[:, 0], frozen_logprobs={"teacher": teacher[:, 0]})
    losses = Distillation("")(MicroBatch(rollout, list(range(5)), rollout.spans, {"logprobs": logprobs}))
    found, exact = (old.exp() * losses).sum(), (logprobs.exp() * (logprobs - teacher)).sum()
    torch.testing.assert_close(found, exact)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, retain_graph=True) for each in (found, exact)))


def test_the_student_nears_its_teacher_with_no_reward_logged_and_no_alarm():
    sampling = Sampling(max_new_tokens=1)  # so that most turns are cut off
    module = student(group_size=8, sampling=sampling, val_sampling=sampling, val_samples=8, lr=3e-3)
    data = RLDataModule(ROWS, ROWS, batch_size=4)
    run = trace(module, data, Health(window=2), max_steps=13, check_val_every_n_epoch=13)
    assert run.logged("losses/distillation")[-1] < run.logged("losses/distillation")[0] / 3
    assert not {"train/reward", "train/equal_groups", "val/reward"} & {*run.metrics[0], *module.last_evaluation}

    episodes = [episode for batch in make_trainer().predict(module, data) for episode in batch]
    expected = gaps(module.networks.policy.model, episodes)[1].mean().item()
    assert module.last_evaluation["val/losses/distillation"] == pytest.approx(expected, abs=1e-4)


def test_a_greedy_validation_still_estimates_the_kl_on_sampled_episodes():
    def validated(**settings):
        module = student(group_size=1, **settings)
        metrics = validate(module, RLDataModule(val=ROWS))
        return metrics["val/losses/distillation"], metrics["val/entropy"]

    greedy, sampled = validated(), validated(val_sampling=Sampling(temperature=1.0))
    assert greedy[0] == pytest.approx(sampled[0])
    assert greedy[1] != pytest.approx(sampled[1])


def test_beside_a_teacher_health_still_tells_of_rewards_that_fail():
    module = student(rewards=lambda completions: [None] * len(completions), group_size=2)
    with pytest.warns(match="100% of episodes were unscored"):
        trace(module, max_steps=3)


@pytest.mark.parametrize(("ours", "theirs"), [(48, 16), (16, 48)])
def test_a_vocabulary_may_be_padded_differently(ours, theirs, tmp_path):
    teacher = save_model(tmp_path, "gpt2", TOKENIZER, vocab_size=theirs)
    policy = make_model("llama", TOKENIZER, vocab_size=ours)
    run = trace(GRPO(policy, tokenizer=TOKENIZER, losses=[Distillation(teacher)], group_size=1, sampling=Sampling(4)))
    gap = gaps(run.start[0], run.episodes, AutoModelForCausalLM.from_pretrained(teacher))[1]
    assert run.logged("loss") == [pytest.approx(gap.mean().item(), abs=1e-4)]


def test_another_tokenizer_is_refused_before_weights_load(tmp_path):
    module = student(save_model(tmp_path, tokenizer=ASCII))
    with pytest.raises(LitRLError, match="has another tokenizer than the policy: token 5 is '0' in it, and 'a'"):
        trace(module)
    assert not hasattr(module, "networks")


def test_a_token_that_falls_on_the_teachers_padding_is_named(tmp_path):
    ours = make_tokenizer(FEW_CHARACTERS)
    ours.add_tokens(["<think>"])
    terms = [Distillation(save_model(tmp_path, "gpt2", TOKENIZER, vocab_size=48))]
    module = GRPO(make_model("llama", ours), tokenizer=ours, losses=terms, group_size=1, sampling=Sampling(4))
    with pytest.warns(match="never trained on 1 of the policy's tokens.*<think>"):
        trace(module)


def test_resuming_with_another_teacher_is_told_of():
    trace(student()).trainer.save_checkpoint("first.ckpt")
    with pytest.warns(match="had another teacher"):
        trace(student(make_model("gpt2", TOKENIZER, seed=2)), max_steps=2, ckpt_path="first.ckpt")


def test_a_teacher_in_the_precisions_type_is_never_widened_and_scores_the_same(tmp_path):
    folder, teacher = save_model(tmp_path, "llama", TOKENIZER), make_model("llama", TOKENIZER, seed=1)
    deepcopy(teacher).bfloat16().save_pretrained(folder)
    loaded = ModelOrigin(str(folder)).load_frozen(torch.bfloat16, Ranks())
    assert {weight.dtype for weight in loaded.parameters()} == {torch.bfloat16}
    named, given = (trace(student(each), precision="bf16-mixed").rollouts[0] for each in (folder, teacher))
    assert torch.equal(named.frozen_logprobs["teacher"], given.frozen_logprobs["teacher"])


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


CALL = {"id": "0", "type": "function", "function": {"name": "add", "arguments": '{"a": 1, "b": 2}'}}
CHATS = [
    [user("Hi"), assistant("Hello")],
    [user("Hi"), assistant("Yes?"), user("Bye"), assistant("No", weight=0), user("Do"), assistant("Bye"), user("!")],
    [user("1+2"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "3"}, assistant("3")],
]
# The same, as the model must read them. What it must learn is in «».
TEXTS = [
    "[user\nHi]\n[assistant\n«Hello]»",
    "[user\nHi]\n[assistant\n«Yes?]»\n[user\nBye]\n[assistant\nNo]\n[user\nDo]\n[assistant\n«Bye]»",
    '[user\n1+2]\n[assistant\n«<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>]»\n'
    "[tool\n3]\n[assistant\n«3]»",
]


def imitator(**settings):
    policy = make_model(tokenizer=ASCII, max_position_embeddings=1024)
    return GRPO(policy, **{"tokenizer": ASCII, "losses": [Supervised()], "lr": 1e-2, "seed": 0} | settings)


def demonstrations(**settings):
    return RLDataModule([{"messages": chat} for chat in CHATS], **{"batch_size": 3, "shuffle": False} | settings)


def naive_loss(model, texts):
    """transformers' own loss for each text, with labels only on the marked tokens."""
    total = count = 0
    for text in texts:
        parts = text.replace("[", "<|im_start|>").replace("]", "<|im_end|>").replace("»", "«").split("«")
        pairs = [(i, i if place % 2 else -100) for place, part in enumerate(parts) for i in ASCII.encode(part)]
        ids, labels = torch.tensor(pairs).T
        total = total + cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        count += (labels != -100).sum()
    return total / count


class Idle(LocalSampler):
    def update_weights(self, *_):
        raise AssertionError("Nothing should be sampled.")


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_supervised_is_cross_entropy_on_the_assistants_turns_in_one_pass(micro_batch_tokens):
    def never(completions):
        raise AssertionError("Nothing should be rewarded.")

    module, fed = imitator(micro_batch_tokens=micro_batch_tokens, rewards=never, sampler=Idle()), []
    module.on_train_batch_start = lambda *_: fed.append(count_fed(module.networks.policy.model.model.embed_tokens))
    run = trace(module, demonstrations())
    (loss := naive_loss(run.start[0], TEXTS)).backward()
    assert_same_gradient(run.raw_gradients[0], gradients(run.start[0]))
    assert run.logged("loss") == run.logged("losses/supervised") == [pytest.approx(loss.item())]
    assert len(fed[0]) == (3 if micro_batch_tokens == 1 else 1)
    assert not module.networks.frozen
    assert "train/reward" not in run.metrics[0]


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        ({"prompt": "1+2=", "completion": "3", "answer": "4"}, {}, "1+2=«3<eos>»"),
        ({"q": "1+2", "answer": 3}, {"prompt_template": "{q}?", "as_chat": True}, "[user\n1+2?]\n[assistant\n«3]»"),
        ({"messages": CHATS[0]}, {"system_prompt": "S"}, "[system\nS]\n" + TEXTS[0]),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, {}, TEXTS[0]),
        ({"prompt": CHATS[2][:1], "completion": CHATS[2][1:]}, {}, TEXTS[2]),
        ({"prompt": CHATS[0][:1], "completion": CHATS[0][1]}, {}, TEXTS[0]),
        ({"prompt": "Hi", "messages": CHATS[0], "answer": "42"}, {}, TEXTS[0]),
        ({"prompt": [user("Hi"), assistant("He")], "completion": "llo"}, {}, "[user\nHi]\n[assistant\nHe«llo]»"),
        (
            {"prompt": [user("Hi"), assistant("He")], "answer": "llo"},
            {"chat_template_kwargs": {"continue_final_message": True}},
            "[user\nHi]\n[assistant\nHe«llo]»",
        ),
        (
            {"prompt": [*CHATS[0], user("Bye")], "answer": "Bye"},
            {},
            "[user\nHi]\n[assistant\nHello]\n[user\nBye]\n[assistant\n«Bye]»",
        ),
    ],
)
def test_each_layout_of_a_demonstration_has_its_held_out_loss(row, options, text):
    module = imitator(compile=False)
    found = validate(module, RLDataModule(val=[row], **options))
    assert found["val/losses/supervised"] == pytest.approx(naive_loss(module.networks.policy.model, [text]).item())


def test_tools_without_a_reward_leave_validation_its_loss():
    rows = [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}]
    run = trace(
        imitator(environment=Tools([add]), lr=0.0), RLDataModule(rows, rows, batch_size=1), val_check_interval=1
    )
    assert run.logged("loss") == [pytest.approx(run.module.last_evaluation["val/losses/supervised"])]
    assert "val/reward" not in run.module.last_evaluation


def test_memory_is_planned_for_the_longest_demonstration():
    chats = [[user("b" * 20), assistant("a")], [user("Hi"), assistant("a" * 90), user("?"), assistant("a" * 90)]]
    data = RLDataModule([{"messages": chat} for chat in chats], batch_size=2, max_prompt_tokens=50)
    run = trace(imitator(sampling=Sampling(4)), data)
    sizing = Sizing(run.module.settings, run.module.origins, data, run.trainer, 0)
    assert sizing.prompt == max(len(each.prompt_ids) for each in run.episodes)
    assert sizing.longest == sizing.prompt + max(len(each.context_ids) for each in run.episodes)


@pytest.mark.slow
def test_a_demonstration_with_a_call_is_token_for_token_what_the_policy_then_plays():
    module = imitator(environment=Tools([add]), sampling=Sampling(80), lr=1.5e-2, lr_schedule="cosine", warmup_steps=3)
    rows = [{"messages": CHATS[2]}]
    data = RLDataModule(rows, rows, batch_size=1)
    run = trace(module, data, Health(window=2), max_steps=70, limit_val_batches=0)
    ((played,),) = make_trainer().predict(module, data)
    assert "You can call these tools" in ASCII.decode(played.prompt_ids)
    assert (played.prompt_ids + played.context_ids, played.action_mask) == (run.tokens[0], run.episodes[0].action_mask)


@pytest.mark.parametrize("kind", ["distillation", "supervised"])
def test_a_run_resumes_bit_for_bit_and_exports_and_loads_without_its_teacher(kind, tmp_path):
    teacher = save_model(tmp_path / "teacher", "gpt2")

    def train(steps, **options):
        term = Supervised() if kind == "supervised" else Distillation(teacher)
        module = imitator(losses=[term], group_size=1, sampling=Sampling(4))
        return trace(module, demonstrations(batch_size=2, shuffle=True), max_steps=steps, **options)

    train(1).trainer.save_checkpoint("first.ckpt")
    unbroken, resumed = train(2), train(2, ckpt_path="first.ckpt")
    assert torch.equal(resumed.weights[-1], unbroken.weights[-1])

    resumed.trainer.save_checkpoint("last.ckpt")
    assert GRPO.load_from_checkpoint("last.ckpt").settings.losses == resumed.module.settings.losses
    shutil.rmtree(teacher)
    export(Path("last.ckpt"), Path("exported"))
    trained = deepcopy(resumed.module.networks.policy.model.state_dict())
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("exported").state_dict(), trained)
    torch.testing.assert_close(GRPO.load_from_checkpoint("last.ckpt").networks.policy.model.state_dict(), trained)


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (imitator, lambda: RLDataModule([{"messages": CHATS[0]}, {"messages": [user("Hi")]}]), "2.*nothing to imitate"),
        (imitator, lambda: RLDataModule([{"prompt": "a", "completion": CHATS[2][1:]}]), "Set as_chat"),
        (imitator, lambda: RLDataModule([{"prompt": "a", "completion": CHATS[2][1:2]}]), "Set as_chat"),
        (imitator, lambda: RLDataModule([{"prompt": CHATS[0], "answer": "!"}]), "1.*has a reference too"),
        (imitator, lambda: DataLoader(ROWS, batch_size=2), "Give the Trainer one as `datamodule`"),
        (lambda: imitator(spare_prompts=1), demonstrations, "Set spare_prompts to 0"),
        (lambda: student(algorithm=PPO), lambda: None, "Use GRPO instead of PPO"),
        (lambda: student(kl_coef=0.1, kl_in="reward"), lambda: None, "kl_in to 'loss'"),
        (lambda: student(rewards=letters), lambda: None, "a group of 1 learns nothing"),
        (lambda: student(losses=[Distillation(TEACHER, 0)], group_size=2), lambda: None, "Nothing gives a reward"),
    ],
)
def test_a_mistake_is_named(make, data, message):
    with pytest.raises(LitRLError, match=message):
        trace(make(), data())
