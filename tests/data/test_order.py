"""Another order of prompts can take the fixed one's place, be told the results, and be resumed."""

from lit_rl import RLDataModule
from lit_rl.checkpoints import find_last_checkpoint
from lit_rl.data.order import Draw
from tests.support.runs import PROMPTS, fit, make_module


class AfterTheBest:
    """Each step takes the two rows after the one that did best in the step before."""

    def __init__(self):
        self.first, self.seen = 0, []

    def next(self, step):
        return [Draw(None, (self.first + place) % len(PROMPTS)) for place in range(2)]

    def observe(self, step, episodes):
        self.seen.append((step, sorted({episode.group for episode in episodes})))
        best = max(episodes, key=lambda episode: episode.total_reward)
        self.first = self.next(step)[best.group].row + 1
        return {}

    def state_dict(self, step):
        return {"first": self.first}

    def load_state_dict(self, state):
        self.first = state["first"]


class Ordered(RLDataModule):
    def __init__(self):
        super().__init__([{"prompt": prompt} for prompt in PROMPTS], batch_size=2)
        self.order = AfterTheBest()

    def prompt_order(self, fixed):
        return self.order


def last_row_wins(prompts):
    return [PROMPTS.index(prompt) for prompt in prompts]


def rows_of(*runs):
    return [sorted({PROMPTS.index(prompt) for prompt, _ in step}) for run in runs for step in run.samples]


def test_an_order_follows_the_results_across_a_resume(tmp_path):
    saving = {"default_root_dir": tmp_path, "enable_checkpointing": True}
    first = fit(make_module(rewards=last_row_wins), Ordered(), max_steps=2, **saving)
    last = find_last_checkpoint(tmp_path)
    second = fit(make_module(rewards=last_row_wins), Ordered(), max_steps=5, ckpt_path=last, **saving)
    assert rows_of(first, second) == [[0, 1], [2, 3], [0, 4], [0, 1], [2, 3]]


def test_it_is_told_of_the_groups_that_were_dropped_too():
    data = Ordered()
    run = fit(make_module(rewards=last_row_wins, spare_prompts=1), data, max_steps=2)
    assert data.order.seen == [(0, [0, 1]), (1, [0, 1])]
    assert [len(rows) for rows in rows_of(run)] == [1, 1]
