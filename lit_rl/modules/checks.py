"""What a run refuses, before any weights load where that is possible."""

from collections.abc import Sequence

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy
from transformers import PreTrainedTokenizerBase

from lit_rl.callbacks import RefreshReference
from lit_rl.data import RLDataModule
from lit_rl.data.datamodule import Stage
from lit_rl.envs import Agent, OpenEnv
from lit_rl.errors import LitRLError, require, warn
from lit_rl.integration.attaching import callbacks_of, undo_compile
from lit_rl.integration.strategy import has_static_graph
from lit_rl.losses import RouterBalance
from lit_rl.models.classifiers import empty_classifier
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.reference import STAYS
from lit_rl.models.routers import asks_for_balance, experts_per_token
from lit_rl.models.vision import can_see, require_sight
from lit_rl.modules import strategies
from lit_rl.modules.origins import Origins
from lit_rl.modules.settings import Settings
from lit_rl.ranks import Ranks
from lit_rl.rollout.episode import AGENT, ENVIRONMENT
from lit_rl.rollout.rewarding import Rewarder
from lit_rl.types import Episode

UNSUPPORTED = "The strategy {} is not supported. To shard, use ModelParallelStrategy (FSDP2): -c configs/fsdp2.yaml."
REFUSED_CALLBACKS = {
    LearningRateFinder: "Tuner.lr_find looks for the rate at which the loss falls fastest, and this loss doesn't show "
    "progress. Compare train/reward over short runs, at rates from 1e-6 to 1e-4.",
    BatchSizeFinder: "Tuner.scale_batch_size looks for the batch that fills the memory, which batch_size doesn't "
    "decide here. Micro-batches follow the card by themselves: see `lit-rl doctor -c CONFIG`.",
    StochasticWeightAveraging: "StochasticWeightAveraging copies the module before its weights load, so it has "
    "none to average. Use WeightAveraging, which takes the same equal average by default.",
}


def check_joining(module: LightningModule, settings: Settings, trainer: Trainer) -> None:
    """Refuse what Lightning would otherwise refuse in words that don't name our arguments, or would change."""
    require(
        not undo_compile(module),
        "torch.compile can't trace a step that samples and calls rewards. Pass the module itself: it compiles its "
        "models where that helps, as its `compile` setting says.",
    )
    require(not trainer.gradient_clip_val, "Set the module's max_grad_norm instead of the Trainer's gradient_clip_val.")
    require(
        trainer.accumulate_grad_batches == 1,
        "Gradients accumulate by themselves. Remove accumulate_grad_batches, raise the data's batch_size, and bound "
        "memory with the module's micro_batch_tokens.",
    )
    # This must come before the Trainer has put its 1,000 epochs in the place of no limit.
    ends = trainer.max_steps >= 0 or (trainer.max_epochs or -1) > 0
    require(
        ends or trainer.state.fn != "fit" or settings.lr_schedule not in ("linear", "cosine"),
        f"The {settings.lr_schedule} lr_schedule needs to know where the run ends. Set the Trainer's max_steps or "
        "max_epochs.",
    )


def check_strategy_name(name: str) -> None:
    """Refuse a strategy by its name or class path, since without a GPU these fail before a Trainer exists."""
    require(not name.rpartition(".")[2].lower().startswith(("fsdp", "deepspeed")), UNSUPPORTED.format(name))


def check_trainer(trainer: Trainer) -> None:
    strategy = trainer.strategy
    require(not isinstance(strategy, FSDPStrategy | DeepSpeedStrategy), UNSUPPORTED.format(type(strategy).__name__))
    if has_static_graph(strategy):
        raise LitRLError("DDP can't accumulate micro-batches with static_graph. Remove it from the strategy.")
    if trainer.precision in ("bf16-true", "16-true"):
        warn(f"{trainer.precision} keeps weights in 16 bits, which rounds small updates away. Use bf16-mixed.")


def check_callbacks(trainer: Trainer, origins: Origins) -> None:
    for callback in callbacks_of(trainer):
        for kind, reason in REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                if kind is not StochasticWeightAveraging:
                    callbacks_of(trainer).remove(callback)  # The Tuner put it there, and won't get to take it out.
                raise LitRLError(reason)
        require(
            not (isinstance(callback, WeightAveraging) and strategies.shards(trainer)),
            f"{type(callback).__name__} needs a whole copy of the module, and FSDP2 shards it. Use DDP.",
        )
        require(not (isinstance(callback, RefreshReference) and origins.reference), STAYS)


def check_models(origins: Origins, settings: Settings, tokenizer: PreTrainedTokenizerBase, trainer: Trainer) -> None:
    config = origins.policy.config
    seq2seq = config.is_encoder_decoder
    tokens = min(len(tokenizer), config.get_text_config().vocab_size)
    require(
        not (seq2seq and settings.environment),
        "An encoder-decoder policy plays single turns only. Remove the environment, or use a causal model.",
    )
    if settings.classifies:
        empty_classifier(config)  # Its export would fail only once it has trained.
    for other in origins.others:
        require(
            other.config.get_text_config().vocab_size >= tokens and other.config.is_encoder_decoder == seq2seq,
            f"The {other.role} '{other.name}' can't read the policy's tokens. Use one of the same family.",
        )
        if other.name != origins.policy.name and other.has_tokenizer:
            _check_tokenizer(other, tokenizer, warns=other is not origins.critic)  # A critic learns what it lacks.
    for origin in (origins.policy, *origins.others):
        lora = settings.lora if origin in origins.trained else None
        require(
            not (strategies.shards(trainer) and origin.is_quantized(lora)),
            f"FSDP2 can't shard the {origin.role}'s 4-bit weights, and would save nothing, since sampling needs them "
            "whole on each device. Use DDP: -c configs/ddp.yaml.",
        )


def check_sight(origins: Origins, data: RLDataModule | None) -> None:
    for origin in (origins.policy, *origins.others) if data and data.has_pictures else ():
        require_sight(origin.processor and can_see(origin.config), origin.config, origin.role)


def _check_tokenizer(other: ModelOrigin, tokenizer: PreTrainedTokenizerBase, warns: bool) -> None:
    """Refuse a model whose tokenizer differs from the policy's. Either may have more tokens at its end."""
    ours, theirs = ({i: token for token, i in each.get_vocab().items()} for each in (tokenizer, other.load_tokenizer()))
    if differing := [i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]]:
        first = min(differing)
        raise LitRLError(
            f"The {other.role} '{other.name}' has another tokenizer than the policy: token {first} is "
            f"{theirs[first]!r} in it, and {ours[first]!r} in the policy's. Use a model of the same family."
        )
    if warns and (lacking := [ours[i] for i in sorted(ours.keys() - theirs.keys() - {tokenizer.pad_token_id})]):
        warn(
            f"The {other.role} '{other.name}' was never trained on {len(lacking)} of the policy's tokens, such as "
            f"{lacking[:8]}, so it teaches the policy to avoid them. If those matter, use a model that has them."
        )


def check_routers(policy: ModelOrigin, settings: Settings) -> None:
    terms = [term.name for term in settings.losses if "router_balance" in term.needs]
    require(
        not terms or experts_per_token(policy.config),
        f"'{policy.name}' is no mixture of experts, so it has no router to balance. Remove {terms} from losses.",
    )
    if asks_for_balance(policy.config) and not terms:
        weight = getattr(policy.config.get_text_config(), "router_aux_loss_coef", RouterBalance.weight)
        warn(
            f"The config of '{policy.name}' sets output_router_logits, but its routers' balance loss is left out. To "
            f"train on it, add lit_rl.losses.RouterBalance(weight={weight}) to losses."
        )


def check_rewards(rewarders: dict[Stage, Rewarder], data: RLDataModule | None, settings: Settings) -> None:
    """Refuse a run that nothing rewards or teaches, and settings that its rewards don't suit."""
    if "predict" in rewarders:
        return
    recorded = data is not None and data.recorded
    has_environment = settings.environment is not None
    for place, (split, rewarder) in enumerate(rewarders.items()):
        sources = list(data.sources(split)) if data else []
        for name in sources or ([] if place else [None]):
            require(
                rewarder.by_source[name].terms or has_environment or recorded or settings.teaching,
                f"Nothing gives a reward{f' to the source {name!r}' if name else ''}. Pass `rewards`, or an "
                "`environment`, or train on recorded episodes, or put Distillation or Supervised in `losses`.",
            )
    if isinstance(settings.pass_reward, dict) and not recorded:
        known = sorted({AGENT, ENVIRONMENT}.union(*(rewarder.weights for rewarder in rewarders.values())))
        for name in settings.pass_reward:
            require(name in known, f"pass_reward names {name!r}, which is no reward. Use one of {known}.")
    if (training := rewarders.get("train")) is None:
        return
    if settings.teaching and not recorded and (settings.imitates or not (has_environment or training.weights)):
        settings.check_without_rewards()
    elif not settings.advantage.uses_token_rewards:  # It weighs the rewards by their names.
        for name, term in (item for rewards in training.by_source.values() for item in rewards.terms.items()):
            require(
                training.weights[name] == term.weight,
                f"Two sources weigh a reward named {name!r} differently, and {type(settings.advantage).__name__} "
                "knows it by its name alone. Rename one.",
            )


def check_groups(episodes: Sequence[Episode], settings: Settings) -> None:
    """Check that a group's members meet one problem, as they are compared. An agent's first call is its own affair."""
    if not (settings.environment and settings.advantage.needs_groups) or isinstance(settings.environment, Agent):
        return
    firsts: dict[int, Episode] = {}
    for episode in filter(lambda episode: episode.steps, episodes):
        first = firsts.setdefault(episode.group, episode)
        if episode.prompt_input == first.prompt_input:
            continue
        found = f"two episodes of a group opened differently: {_difference(str(first.prompt), str(episode.prompt))}."
        # A user's own environment may differ on purpose. OpenEnv drops, unseen, a seed that a reset doesn't name.
        require(
            not isinstance(settings.environment, OpenEnv),
            f"The OpenEnv server ignores the seed, as {found} Have its reset take `seed`, or choose the problem by "
            "reset_columns. If only a field such as an id differs, leave that out with `observation`. Or compare no "
            "episodes: use PPO, or advantage=ReinforcePlusPlus() with group_size=1.",
        )
        warn(
            f"Despite their common seed, {found} If those are different problems, their advantages are mostly luck. "
            "Draw the problem from the seed that reset is given.",
            topic="different openings",
        )
        return


def _difference(first: str, second: str) -> str:
    start = next((place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))
    return " and ".join(f"…{text[max(start - 30, 0) : start + 30]}…" for text in (first, second))


def check_seeds(seed: int, ranks: Ranks) -> None:
    seeds = ranks.gather(seed)
    require(len(set(seeds)) == 1, f"The ranks' seeds are {seeds}, but they share each batch. Give all one seed.")


def check_training_data(data: RLDataModule | None, settings: Settings) -> None:
    settings.check_credit(several_turns=settings.environment is not None or bool(data and data.recorded))
    if data is not None:
        check_batch_size(data.batch_size, settings)


def check_batch_size(prompts: int, settings: Settings) -> None:
    require(
        prompts - settings.spare_prompts >= settings.minibatches,
        f"A batch of {prompts} prompts, {settings.spare_prompts} of them spare, can't fill {settings.minibatches} "
        "minibatches. Raise batch_size, or lower spare_prompts or minibatches.",
    )
