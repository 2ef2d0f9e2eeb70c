"""SmolLM2-135M learns to solve word problems with a calculator, by a warm start and GRPO: `python -m benchmarks.skill`.

Each stage keeps its result, its model and its held-out episodes, and a finished one is not repeated.
"""

import argparse
import re
import time
from dataclasses import replace
from itertools import chain
from pathlib import Path

from lightning import Trainer

from benchmarks.measure import DEVICE, hardware
from benchmarks.results import QUIET, cell, print_table, remembered
from benchmarks.word_problems import TEST, TRAINING, calculate, demonstrations, problems
from benchmarks.workloads import SMOL
from lit_rl import GRPO, EpisodeLimits, RLDataModule, Sampling
from lit_rl.callbacks import EpisodeLog, Progress
from lit_rl.callbacks.episodes import episode_record
from lit_rl.envs import Tools
from lit_rl.losses import Supervised
from lit_rl.rewards import last_number
from lit_rl.runs import journal

TASK = {"environment": Tools([calculate]), "rewards": last_number, "limits": EpisodeLimits(max_turns=2)}
TURN, AMPLE = Sampling(max_new_tokens=56), Sampling(max_new_tokens=256)
WARM_START = {"losses": [Supervised()], "lr": 1e-4, "lr_schedule": "linear", "warmup_steps": 3, "sampling": TURN}
WARM_STEPS, WARM_BATCH = 30, 8
# After the warm start nearly every token is certain, and only a higher temperature tries other operations.
RL = {"group_size": 8, "lr": 1e-5, "lr_schedule": "linear", "sampling": replace(TURN, temperature=1.3)}
RL_STEPS, RL_BATCH = 50, 8
COLUMNS = {
    "correct": "Correct",
    "mentioned": "Answer anywhere",
    "called": "Called the tool",
    "from_tool": "Correct, and the tool's result",
}


def make_trainer(**settings):
    return Trainer(accelerator=DEVICE.type, devices=1, precision=hardware()["precision"], **QUIET | settings)


def judge(episode):
    """Beside the reward, what would show that it is too strict, or was earned some other way."""
    (answer,) = episode.sample.references
    said = " ".join(step.action for step in episode.steps).replace(",", "")
    results = [message["content"] for step in episode.steps[1:] for message in step.observation]
    return {
        "correct": episode.total_reward == 1,
        "mentioned": answer in re.findall(r"\d+", said),
        "called": any("tool_calls" in step.message for step in episode.steps),
        "from_tool": episode.total_reward == 1 and results == [answer] and episode.steps[-1].action.strip() == answer,
    }


def evaluate(module, folder, each):
    """Greedily, on the test wordings, and on new numbers in the training wordings."""
    result = {}
    for name, rows in {"test": problems(TEST, each), "training": problems(TRAINING, each // 5 or 1)}.items():
        episodes = [*chain.from_iterable(make_trainer().predict(module, RLDataModule(test=rows)))]
        (path := folder / f"{name}-wordings.jsonl").unlink(missing_ok=True)
        journal.append(path, list(map(episode_record, episodes)))
        verdicts = list(map(judge, episodes))
        result[name] = {key: sum(verdict[key] for verdict in verdicts) / len(verdicts) for key in COLUMNS}
    return result


def untrained(policy, folder, tool, options):
    task = TASK if tool else {"rewards": last_number}
    return evaluate(GRPO(policy, sampling=TURN if options.toy else AMPLE, **task), folder, options.each)


def train(policy, folder, settings, data, steps, options):
    module, start = GRPO(policy, **TASK, **settings), time.perf_counter()
    shown = {"callbacks": [Progress(), EpisodeLog(episodes=16, folder=folder)], "enable_progress_bar": True}
    make_trainer(max_steps=steps, default_root_dir=folder, **shown).fit(module, data)
    minutes = (time.perf_counter() - start) / 60
    module.save_pretrained(folder / "model")
    return evaluate(module, folder, options.each) | {"minutes": minutes}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default=SMOL)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--toy", action="store_true", help="one step of each stage, and few problems")
    parser.add_argument("--output", type=Path, help="by default runs/skill, or runs/skill-toy")
    options = parser.parse_args(arguments)
    options.each = 1 if options.toy else 10
    root, results = options.output or Path("runs/skill" + "-toy" * options.toy), {}

    def stage(title, name, function, policy, *settings):
        result = remembered(root / name / "result.json", function, policy, root / name, *settings, options)
        results.setdefault(title, []).append(result)
        print(f"{name}: {result}", flush=True)

    stage("Untrained, without the tool", "untrained-alone", untrained, options.policy, False)
    stage("Untrained", "untrained", untrained, options.policy, True)
    evaluated = [row["prompt"] for row in problems(TRAINING, 2)]
    prompts = [row for row in problems(TRAINING, 50) if row["prompt"] not in evaluated]
    for seed in options.seeds:
        data, steps = RLDataModule(demonstrations(20), batch_size=WARM_BATCH), 1 if options.toy else WARM_STEPS
        stage("After the warm start", f"warm-{seed}", train, options.policy, WARM_START | {"seed": seed}, data, steps)
        data, steps = RLDataModule(prompts, batch_size=RL_BATCH), 1 if options.toy else RL_STEPS
        stage("After GRPO", f"rl-{seed}", train, root / f"warm-{seed}/model", RL | {"seed": seed}, data, steps)

    def row(title, runs):
        cells = [cell([run["test"][key] for run in runs]) for key in COLUMNS]
        minutes = cell([run.get("minutes", 0) for run in runs], 1)
        return title, *cells, cell([run["training"]["correct"] for run in runs]), minutes

    columns = ["On the test wordings", *COLUMNS.values(), "Correct on the training wordings", "Minutes of training"]
    print_table(columns, [row(*each) for each in results.items()])


if __name__ == "__main__":
    main()
