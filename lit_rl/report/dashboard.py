"""The logged metrics, grouped by meaning, for TensorBoard and the report alike."""

SET = "(?!pass_at_|rewards/|reward_failures/|metrics/|losses/)[^/]+"  # the name of a source, or of a validation set

# section -> chart -> regular expressions, each of which matches a whole metric name
CHARTS = {
    "Reward": {
        "Reward": ["train/reward", "val/reward", "train/comparable_reward"],
        "Reward by function": ["train/rewards/.+", "val/rewards/.+"],
        "Pass@k": [r"val/pass_at_\d+"],
        "Pass@k by function": [r"val/pass_at_\d+/(?!.*_(se|low|high)$).+"],
        "Your metrics": ["train/metrics/.+", "val/metrics/.+"],
        "Spread of reward": ["train/reward_std"],
        "Groups with equal rewards": ["train/equal_groups"],
        "Prompts by pass rate": [f"train/solved_{often}" for often in ("always", "mostly", "seldom", "never")],
        "Prompts by mean reward": [f"train/prompt_reward_p{percentile}" for percentile in (50, 10, 90)],
    },
    "Preference pairs": {
        "Accuracy": ["train/accuracy", "val/accuracy", f"val/{SET}/accuracy"],
        "Margin": ["train/margin", "val/margin"],
        "Reward by side": ["(train|val)/(chosen|rejected)_reward"],
    },
    "Curriculum and hints": {
        "Chance to teach": ["train/curriculum/chance"],
        "Prompts with evidence": ["train/curriculum/seen"],
        "Share with a hint": ["train/hints/prompts", "train/hints/groups"],
        "Tokens of a hint": ["train/hints/tokens"],
        "Pass rate with a hint": ["train/hints/pass_rate"],
    },
    "Sources and validation sets": {
        "Reward by source": [f"train/{SET}/reward"],
        "Reward by validation set": [f"val/{SET}/reward"],
        "Pass@k by validation set": [rf"val/{SET}/pass_at_\d+"],
        "Episodes by source": [f"train/{SET}/episodes"],
        "Equal groups by source": [f"train/{SET}/equal_groups"],
        "Length by source": [f"train/{SET}/completion_length"],
        "Length by validation set": [f"val/{SET}/completion_length"],
    },
    "Policy": {
        "Entropy": ["train/entropy", "train/entropy_threshold", "val/entropy"],
        "KL from the reference": ["train/kl"],
        "KL coefficient": ["train/kl_coef"],
        "Completion length": ["train/completion_length", "val/completion_length"],
        "Cut off": ["train/truncated", "val/truncated"],
        "Turns": ["train/turns", "val/turns"],
    },
    "Update": {
        "Loss": ["train/loss"],
        "Supervised or distillation loss": ["(train|val)/losses/(supervised|distillation)"],
        "Loss by term": ["train/losses/.+", "val/losses/.+"],
        "Gradient norm": ["train/grad_norm"],
        "Learning rate": ["train/lr"],
        "Clipped tokens": ["train/clip_fraction"],
        "KL of one step": ["train/policy_kl"],
    },
    "Sampler": {
        "Sampler against trainer": ["train/logprob_gap"],
        "Staleness, in steps": ["train/staleness"],
        "Corrected tokens": ["train/capped_tokens", "train/masked_tokens", "train/masked_sequences"],
    },
    "Critic": {
        "Value loss": ["train/value_loss"],
        "Explained variance": ["train/explained_variance"],
    },
    "Failures": {
        "Failed episodes": ["train/episode_failures", "val/episode_failures"],
        "Unscored episodes": ["train/unscored"],
        "Forfeited episodes": ["train/forfeited", "val/forfeited"],
        "Failed calls": ["(train|val)/reward_failures/.+", "(train|val)/environment_failures"],
        "Unmatched step rewards": ["train/unmatched_steps"],
        "Skipped updates": ["train/skipped_updates"],
    },
    "Time": {
        "Seconds a step": ["time/step"],
        "Seconds by phase": ["time/sync", "time/sample", "time/wait", "time/reward", "time/score", "time/update"],
        "Tokens a second": ["perf/tokens_per_second", "perf/sampled_tokens_per_second"],
        "Tokens a forward pass": ["perf/tokens_per_pass"],
        "Peak memory, GB": ["perf/peak_memory_gb"],
    },
}

# For `SummaryWriter.add_custom_scalars`, which matches prefixes unless a pattern is anchored.
LAYOUT = {
    section: {title: ["Multiline", [f"^{pattern}$" for pattern in patterns]] for title, patterns in charts.items()}
    for section, charts in CHARTS.items()
}
