"""Episodes to judge, made by hand."""

from lit_rl.rewards.arguments import TrainerState
from lit_rl.rewards.reward_set import RewardSet
from lit_rl.types import Episode, Sample, Step, StopReason

STATE = TrainerState(global_step=3, max_steps=10, epoch=0)
CHAT = [{"role": "user", "content": "Hi"}]


def make_episode(action, id="row", prompt="Q: ", references=(), stop=StopReason.STOP_TOKEN, **columns):
    step = Step(0, 0, prompt, action, action_ids=tuple(map(ord, action)), stop_reason=stop)
    return Episode(Sample(id, prompt, references, columns), 0, prompt, (1,), (step,), stop)


def make_episodes(*actions, **settings):
    return [make_episode(action, f"row-{index}", **settings) for index, action in enumerate(actions)]


def judge(rewards, episodes, environments=None):
    reward_set = RewardSet(rewards)
    try:
        return reward_set(episodes, environments, STATE)
    finally:
        reward_set.close()


def scores_of(verdicts):
    (results,) = verdicts.results.values()
    return [result and result.score for result in results]


def scores(reward, episodes):
    return scores_of(judge(reward, episodes))


def given_to_kwargs(episodes, environments=None):
    seen = {}
    judge(lambda **kwargs: seen.update(kwargs) or [0.0] * len(episodes), episodes, environments)
    return seen
