"""What a few slow environment calls cost a rollout: `python -m benchmarks.slow_environments`.

The sampler is a stand-in that takes a fixed time for a turn, however many are under way, as an engine with room does.
"""

import argparse
import random
import time
from collections import deque

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_rl import EpisodeLimits, Observation, Sample, Sampling, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import StepResult
from lit_rl.ranks import Ranks
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.rollout.scheduler import Scheduler
from lit_rl.samplers import Completion, Progress, Sampler

TURNS, SLOW_SHARE, SLOWER = 8, 1 / 16, 20


class FixedDelay(Sampler):
    def __init__(self, seconds, lockstep):
        self.seconds, self.lockstep, self.turns = seconds, lockstep, deque()

    def update_weights(self, policy, version):
        pass

    def submit(self, request):
        self.turns.append((time.perf_counter() + self.seconds, request.episode))

    def poll(self):
        time.sleep(min(max(self.turns[0][0] - time.perf_counter(), 0), 0.002))
        done = []
        while self.turns and self.turns[0][0] <= time.perf_counter():
            done.append(Completion(self.turns.popleft()[1], (0,), (0.0,), None, StopReason.LENGTH, (0,)))
        return Progress(done, len(done), len(self.turns))


class Sleeper:
    def reset(self, row, seed):
        self.seconds = iter(row["seconds"])

    def step(self, text):
        time.sleep(next(self.seconds))
        return StepResult("a")


def rollout_seconds(calls, sampler):
    core = Tokenizer(models.WordLevel({"a": 0, "end": 1}, unk_token="a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    chat = ChatFormat(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="end"))
    batch = Observation.from_samples([Sample(n, "a", metadata={"seconds": each}) for n, each in enumerate(calls)], chat)
    limits = EpisodeLimits(max_turns=TURNS, concurrency=len(calls))
    start = time.perf_counter()
    plan = RolloutPlan(batch, (), Sampling(1), environment=Sleeper, limits=limits)
    episodes = Scheduler(sampler, lambda: None, Ranks()).collect(plan, plan.places).episodes
    assert all(len(episode.steps) == TURNS and episode.error is None for episode in episodes)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=0.05, help="of a usual environment call, and of a turn")
    arguments = parser.parse_args()
    draw, usual = random.Random(0), arguments.seconds
    calls = [
        [usual * (SLOWER if draw.random() < SLOW_SHARE else 1) for _ in range(TURNS)] for _ in range(arguments.episodes)
    ]
    slowest = max(map(sum, calls)) + TURNS * usual
    print(f"The slowest of {len(calls)} episodes needs {slowest:.2f} s.\n")
    print("| Episodes advance | Seconds a rollout | × the slowest episode |\n|---|---|---|")
    for name, lockstep in [("at their own pace", False), ("in lockstep", True)]:
        seconds = rollout_seconds(calls, FixedDelay(usual, lockstep))
        print(f"| {name} | {seconds:.2f} | {seconds / slowest:.2f} |")


if __name__ == "__main__":
    main()
