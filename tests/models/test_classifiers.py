"""A critic that starts from a reward model. The reference is transformers' own classifier, run on each prefix alone."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from lit_rl import PPO, LitRLError, LoRA
from lit_rl.advantages import GAE
from lit_rl.models.origin import ModelOrigin
from tests.support import families
from tests.support.runs import LAST, SAVING, TOKENIZER, assert_same, fit, make_module, tiny
from tests.support.tiny import FEW_CHARACTERS, as_reward_model, make_tokenizer, save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


def saved(model, folder="reward", tokenizer=TOKENIZER):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def values(rollout):
    return rollout.flat.values[rollout.flat.mask]


@torch.no_grad()
def prefix_scores(classifier, rollout):
    classifier.config.get_text_config().pad_token_id = None  # or it would pass over a pad token that was sampled
    prefixes = [each.prompt_ids + each.context_ids[:n] for each in rollout.episodes for n in range(each.action_length)]
    return torch.cat([classifier(torch.tensor([ids])).logits[0] for ids in prefixes])


def assert_starts_as(classifier, critic, tolerance=1e-4, **settings):
    run = fit(make_module(PPO, critic=critic, group_size=2, **settings), max_steps=2)
    first, second = run.rollouts
    torch.testing.assert_close(values(first), prefix_scores(classifier, first), atol=tolerance, rtol=0)
    assert not torch.allclose(values(second), prefix_scores(classifier, second), atol=1e-3)  # It has learnt.
    return run


@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("gpt2", {"plain": True}), ("llama", {"lora": LoRA(rank=2)})]
)
def test_the_first_values_are_the_reward_models_scores_of_the_prefixes(family, settings):
    classifier = as_reward_model(tiny(family))
    networks = assert_starts_as(classifier, saved(classifier), **settings).module.networks
    assert networks.critic.tuned == ("plain" not in settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*families.FAMILIES, "gptj", "opt", "ctrl", "gpt_neox", "bloom"])
def test_each_family_that_has_a_classifier(name):
    special = {"gptj": {"rotary_dim": 4}, "opt": {"word_embed_proj_dim": 16, "ffn_dim": 8}, "ctrl": {"dff": 8}}
    model = families.make_model(name, TOKENIZER) if name in families.FAMILIES else tiny(name, **special.get(name, {}))
    if type(model.config) not in AutoModelForSequenceClassification._model_mapping:
        pytest.skip("transformers has no classifier for it")
    classifier = as_reward_model(model)
    classifier.save_pretrained("reward")
    assert_starts_as(classifier, "reward", tolerance=1e-3)


def test_an_object_is_left_as_it_was_since_it_may_also_give_the_rewards():
    classifier = as_reward_model(tiny())
    before = deepcopy(classifier)
    assert_starts_as(before, classifier)
    torch.testing.assert_close(classifier.state_dict(), before.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("named", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_reward_model_that_is_an_adapter_on_a_language_model(named):
    base = AutoModelForSequenceClassification.from_pretrained(save_model("base", "llama", TOKENIZER), num_labels=1)
    adapted = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)).eval()
    base.score.modules_to_save["default"].weight.data.normal_(0, 0.1)
    run = assert_starts_as(adapted, saved(adapted) if named else adapted)
    assert all("lora_" in name for name in run.gradients[0] if ".critic.model." in name)


@pytest.mark.slow
def test_in_4_bits_the_head_is_not_packed():
    classifier = as_reward_model(tiny())
    folder, policy = saved(classifier), save_model("base", "llama", TOKENIZER)
    run = fit(make_module(PPO, policy, critic=folder, lora=LoRA(2, base_dtype="nf4")), max_steps=1)
    critic = run.module.networks.critic.model
    assert any(weight.dtype == torch.uint8 for weight in critic.parameters())
    assert torch.equal(critic.score, classifier.score.weight)
    pair = torch.stack([values(run.rollouts[0]), prefix_scores(classifier, run.rollouts[0])])
    assert pair.corrcoef()[0, 1] > 0.9


@pytest.mark.parametrize("lora", [None, pytest.param(LoRA(rank=2), marks=pytest.mark.slow)])
def test_a_run_resumes_and_loads_with_its_own_reward_model_only(lora):
    policy, critic = save_model("base", "llama", TOKENIZER), saved(as_reward_model(tiny()))

    def module():
        return make_module(PPO, policy, critic=critic, lora=lora, group_size=2)

    unbroken = fit(module(), max_steps=2)
    stopped = fit(module(), max_steps=1, **SAVING)
    stopped.trainer.save_checkpoint(LAST)
    torch.manual_seed(1)  # Nothing in the critic may be drawn at random.
    resumed = fit(module(), max_steps=2, ckpt_path=LAST)
    assert resumed.metrics == unbroken.metrics[1:]
    loaded = PPO.load_from_checkpoint(LAST).networks
    torch.testing.assert_close(loaded.critic.state_dict(), stopped.module.networks.critic.state_dict(), atol=0, rtol=0)

    other = as_reward_model(tiny())
    other.score.weight.data.neg_()
    saved(other)
    with pytest.raises(LitRLError, match="its frozen weights were different"):
        fit(module(), max_steps=2, ckpt_path=LAST)


def test_a_released_run_goes_on_without_the_head_that_it_dropped():
    folder = saved(as_reward_model(tiny("gpt2")))

    def module(critic):
        as_released = {"advantage": GAE(lam=0.95, critic_lam=0.95), "value_head_lr": 1e-3, "center_values": False}
        return make_module(PPO, critic=critic, group_size=2, **as_released)

    fit(module(AutoModelForCausalLM.from_pretrained(folder)), max_steps=1).trainer.save_checkpoint(LAST)
    expected = fit(module(AutoModelForCausalLM.from_pretrained(folder)), max_steps=2, ckpt_path=LAST)
    checkpoint = torch.load(LAST)
    checkpoint["lit_rl"] |= {"format": 1, "as_released": False}
    torch.save(checkpoint, LAST)
    assert_same(fit(module(folder), max_steps=2, ckpt_path=LAST), expected)


def test_its_size_is_known_without_its_weights():
    classifier = as_reward_model(tiny())
    outline = ModelOrigin(saved(classifier), role="critic", reads_score=True).outline(None, None)
    assert outline.num_parameters() == classifier.num_parameters()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved(as_reward_model(tiny("bert"))), "is a bert encoder"),
        (lambda: as_reward_model(tiny("bert")), "is a bert encoder"),
        (lambda: saved(as_reward_model(tiny(), outputs=3)), "has 3 outputs"),
        (
            lambda: saved(as_reward_model(tiny("modernbert-decoder", bos_token_id=1))),
            "not a decoder with one linear layer",
        ),
        (lambda: saved(as_reward_model(tiny(vocab_size=9))), "can't read the policy's tokens"),
        (
            lambda: saved(as_reward_model(tiny()), tokenizer=make_tokenizer(FEW_CHARACTERS[::-1])),
            "The critic 'reward' has another tokenizer than the policy: token 5",
        ),
    ],
)
def test_a_reward_model_that_cant_be_a_critic_is_refused(make, message):
    with pytest.raises(LitRLError, match=message):
        fit(make_module(PPO, critic=make()))
