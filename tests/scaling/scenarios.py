"""Runs that must not depend on the number of ranks. Each gives a module, its data and any callbacks."""

from functools import partial
from pathlib import Path

from jsonargparse import ArgumentParser
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from lit_rl import GRPO, PPO, LoRA, Sampling
from lit_rl.callbacks import Curriculum, Hints, RefreshReference
from lit_rl.envs import Agent
from lit_rl.losses import Distillation, RouterBalance, Supervised
from tests.support import families, pairs
from tests.support.agents import rewriting
from tests.support.parts import Between, Tokens, controller, mixture, recorded
from tests.support.runs import PROMPTS, TOKENIZER, Echo, early_letters, make_data, make_module, tiny

CONFIGS = Path(__file__).parents[2] / "configs"
PRESETS = ["dapo", "dr_grpo", "gspo", "cispo", "rloo", "reinforce_pp"]


def only_for(prompt, otherwise=0.0):
    def reward(prompts, completions):
        pairs = zip(prompts, early_letters(completions), strict=True)
        return [score if asked.startswith(prompt) else otherwise for asked, score in pairs]

    return reward


def grpo():
    """3 prompts on 2 ranks, with clipped gradients, and 5 validation prompts in batches of 3 and 2."""
    module = make_module(top_entropy_fraction=0.5, entropy_coef=0.01, max_grad_norm=0.1, val_samples=2)
    return module, make_data(validate=True, val_batch_size=3), controller()


def ppo():
    """Minibatches of 2 groups and of 1, so a rank idles in every other update."""
    module = make_module(PPO, tiny("gpt2"), top_entropy_fraction=0.5, minibatches=2, group_size=2)
    return module, make_data(), controller()


def separate_critic():
    settings = {"critic_warmup": 1, "epochs": 3, "stop_kl": 1e-5, "group_size": 1, "top_entropy_fraction": 0.5}
    return make_module(PPO, critic=tiny(seed=1), **settings), make_data(), controller()


def rank_without_prompts():
    return make_module(top_entropy_fraction=0.5), make_data(batch_size=1, validate=True, val_batch_size=2)


def rank_without_useful_tokens():
    """Only one prompt has a gradient, and the second batch has none at all."""
    return make_module(rewards=only_for("ab"), kl_coef=0), make_data(batch_size=2, shuffle=False)


def unequal_lengths():
    """One rank needs a micro-batch for each episode, and the other needs one in all."""
    module = make_module(micro_batch_tokens=64, sampling=Sampling(max_new_tokens=16), top_entropy_fraction=0.5)
    return module, make_data(["a", "bad cafe " * 20], batch_size=2), controller()


class Crashing(Echo):
    def step(self, text):
        if text[:1] in ("g", "h"):
            raise ValueError("a crash")
        return super().step(text)


def forfeits():
    """A validation's floor may come from another rank's episode, in a later batch."""
    return make_module(environment=Crashing, val_samples=4), make_data(validate=True, val_batch_size=2)


def multi_turn_lora():
    module = make_module(environment=Echo, rewards=None, lora=LoRA(rank=3), top_entropy_fraction=0.5, group_size=2)
    return module, make_data(), RefreshReference(2)


def multi_turn_ppo():
    return make_module(PPO, environment=Echo, top_entropy_fraction=0.5, group_size=1), make_data(), controller()


def agent():
    return make_module(PPO, environment=Agent(rewriting), rewards=None, group_size=2), make_data(validate=True)


def unscored_rank():
    return make_module(PPO, rewards=only_for("ab", otherwise=None)), make_data(batch_size=2, shuffle=False)


def dynamic_sampling():
    module = make_module(rewards=only_for(("ab", "fad")), spare_prompts=3, kl_coef=0)
    return module, make_data(batch_size=5)


def reference_refresh():
    return make_module(policy=tiny(tie_word_embeddings=True)), make_data(), RefreshReference(2)


def t5():
    return make_module(PPO, tiny("t5"), critic=tiny("t5", seed=1)), make_data(validate=True), controller()


def lora_critic():
    module = make_module(PPO, tiny("gpt2"), critic=tiny("gpt2", seed=1), lora=LoRA(rank=3), critic_warmup=1)
    return module, make_data()


def recomputed():
    return make_module(PPO, activation_checkpointing=True, micro_batch_tokens=16, epochs=2), make_data()


def routed():
    policy, terms = families.make_model("Qwen3-MoE", TOKENIZER), [RouterBalance(1.0)]
    return make_module(policy=policy, losses=terms, activation_checkpointing=True, micro_batch_tokens=24), make_data()


def shared_keys():
    policy = families.make_model("Gemma 4", TOKENIZER)
    return make_module(policy=policy, activation_checkpointing=True), make_data()


def sinks():
    return make_module(policy=families.make_model("gpt-oss", TOKENIZER)), make_data()


def hybrid():
    return make_module(policy=tiny("lfm2"), activation_checkpointing=True, micro_batch_tokens=24), make_data()


def sources():
    """A rank may get no prompt of a source."""
    return make_module(), mixture(val_split=1)


def own_parts():
    """A term with a frozen model, a metric, and a DataLoader."""
    module = make_module(losses=[Between(tiny("gpt2", seed=1))], metrics={"tokens": Tokens()}, micro_batch_tokens=16)
    return module, DataLoader(PROMPTS, batch_size=3)


def distilled():
    """No reward, and a teacher in validation too."""
    module = make_module(losses=[Distillation(tiny("gpt2", seed=1))], rewards=None, group_size=1, kl_coef=0)
    return module, make_data(validate=True)


def supervised():
    rows = [{"prompt": prompt, "completion": prompt[::-1]} for prompt in PROMPTS]
    return make_module(losses=[Supervised()], rewards=None), make_data(train=rows, val=rows)


def reward_model():
    """3 pairs on 2 ranks, of which one takes two micro-batches."""
    rows = pairs.with_margins(pairs.TEXTS)
    return pairs.reward_model(centering=0.1, micro_batch_tokens=16), pairs.pairs(rows, val=rows, batch_size=3)


def dpo():
    return pairs.dpo(lr=1e-3, micro_batch_tokens=16), pairs.pairs(val=pairs.TEXTS, batch_size=3)


def steered():
    """Both ranks must learn the same from each step, and so choose the same prompts and hints."""
    rows = [{"prompt": prompt, "solution": "hg fe"} for prompt in PROMPTS[:3]]
    return (
        make_module(group_size=8, pass_reward=9),
        make_data(train=rows, batch_size=2),
        Curriculum(),
        Hints("solution"),
    )


def preset(name):
    """The file's choice of algorithm, on a tiny model."""
    base = {"model": {"init_args": {"sampling": {"max_new_tokens": 5}}}}
    config = OmegaConf.merge(base, OmegaConf.load(CONFIGS / f"{name}.yaml"))
    settings = OmegaConf.to_container(config, resolve=True)["model"]["init_args"]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(GRPO, skip={"policy"})
    built = parser.instantiate(parser.parse_object(settings))
    module = make_module(**{key: built[key] for key in settings if key not in ("sampling", "lr")})
    return module, make_data(batch_size=module.settings.spare_prompts + max(3, settings.get("minibatches", 1)))


FAST = [grpo, ppo, separate_critic, rank_without_prompts, rank_without_useful_tokens, unequal_lengths, multi_turn_lora]
SLOW = [multi_turn_ppo, agent, unscored_rank, dynamic_sampling, reference_refresh, t5, lora_critic, recomputed]
SLOW += [routed, shared_keys, sinks, hybrid, distilled, supervised, forfeits, steered, reward_model, dpo]
SCENARIOS = {scenario.__name__: scenario for scenario in [*FAST, *SLOW, recorded, own_parts, sources]}
SCENARIOS |= {name: partial(preset, name) for name in PRESETS}
