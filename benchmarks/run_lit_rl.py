"""One workload on lit_rl, with its default settings but for the job's `options`."""

from dataclasses import replace

import lightning as L

from benchmarks.flops import necessary_flops
from benchmarks.measure import Job
from benchmarks.workloads import SST2, reward
from lit_rl import GRPO, PPO, RLDataModule, Sampling
from lit_rl.rewards import Classifier
from lit_rl.samplers import VLLM, LocalSampler


class Recorder(L.Callback):
    def __init__(self, job):
        self.job = job

    def on_train_start(self, trainer, module):
        self.job.start(module.networks.policy.model)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if tokens := self.job.settings.get("warm_up_tokens"):
            tokens = self.job.settings["new_tokens"] if trainer.global_step else tokens
            module.sampling = replace(module.sampling, max_new_tokens=tokens)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        rollout, metrics = outputs["rollout"], outputs["metrics"]
        self.job.add("sample", metrics["time/sample"])
        self.job.add("score", metrics["time/reward"] + metrics["time/score"])
        self.job.add("tokens", sum(len(episode.action_ids) for episode in rollout.episodes))
        self.job.add("flops", necessary_flops(module, rollout))
        self.job.end_step()
        self.tokens_per_pass = metrics.get("perf/tokens_per_pass", 1)

    def on_train_end(self, trainer, module):
        backend, sampled = module.networks.backend, module._run.sampled_policy.copy
        off = backend.off | ({} if sampled.tuned else {"the tuned path": "see the log"})
        notes = [
            f"OFF: {', '.join(path for path in off if off[path] == reason)} ({reason})"
            for reason in dict.fromkeys(off.values())
        ]
        sizes = (
            f"micro-batches of {backend.micro_batch_tokens:,} tokens, {sampled.cache_bytes / 1e9:g} GB for the cache"
        )
        drafts = [f"{self.tokens_per_pass:.2f} tokens a pass"] * (self.tokens_per_pass > 1)
        self.job.finish(*notes or [f"all {backend.name} fast paths on"], sizes, *drafts)


def cutting_turns(settings):
    """A sampler that ends each turn at its given length, since a random model would never stop by itself."""
    sampler = VLLM() if settings.get("vllm") else LocalSampler(settings["draft_tokens"])

    def submit(request, usual=sampler.submit):
        lengths = settings["lengths"][request.group]
        length = min(request.sampling.max_new_tokens, lengths[request.episode[-1] % len(lengths)])
        usual(replace(request, sampling=replace(request.sampling, max_new_tokens=length)))

    sampler.submit = submit
    return sampler


def main():
    job = Job()
    settings = job.settings
    name, policy = settings["workload"], settings["policy"]
    shared = {key: settings[key] for key in ("group_size", "kl_coef", "lr")} | settings.get("options", {})
    shared |= {key: settings[key] for key in ("lr_schedule", "seed") if key in settings}
    shared["sampling"] = Sampling(max_new_tokens=settings["new_tokens"])
    if settings.get("processor"):
        shared["processor_kwargs"] = settings["processor"]
    if "lengths" in settings:
        shared |= {"sampler": cutting_turns(settings), "cache_gb": settings["cache_gb"]}
    if name == "ppo":
        module = PPO(policy, critic=policy, rewards=Classifier(SST2, label="POSITIVE", batch_size=32), **shared)
    else:
        module = GRPO(policy, rewards=reward(name), **shared)
    trainer = L.Trainer(
        max_steps=settings["steps"],
        accelerator="cuda" if settings["cuda"] else "cpu",
        devices=1,
        precision=settings["precision"],
        callbacks=[Recorder(job)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, RLDataModule(train=settings["rows"], batch_size=settings["prompts"], shuffle=False))


if __name__ == "__main__":
    main()
