import pytest
import torch

from lit_rl import LitRLError, Observation, Sample, Sampling, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import EpisodeLimits, StepResult, Tools
from lit_rl.envs.pool import EnvironmentPool
from lit_rl.rollout.episodes import EpisodeLoop
from lit_rl.samplers import Completion, Progress
from tests.models.naive import make_network, naive_scores
from tests.models.test_network import build
from tests.rollout.parts import CHAT, TOKENIZER, Echo, count_fed, make_sampler
from tests.tiny import make_tokenizer

pytestmark = pytest.mark.usefixtures("unchecked")

TEXT = ["abc def gh", "c", "dd ee"]
MESSAGES = [[{"role": "user", "content": text}] for text in TEXT]


def play(environment=Echo, model=None, prompts=TEXT, size=4, limits=EpisodeLimits(), max_tokens=500, **options):
    batch = Observation.from_samples([Sample(row, prompt) for row, prompt in enumerate(prompts)], CHAT)
    with EnvironmentPool(environment, limits, CHAT) as pool:
        loop = EpisodeLoop(
            make_sampler(model or build("llama"), **options), CHAT, Sampling(5), max_tokens, limits, pool
        )
        return loop.play(batch, range(len(prompts)), size, lambda group: (0, group))


def replying(*replies):
    class Scripted:
        def reset(self, row, seed):
            self.replies = iter(replies)

        def step(self, text):
            return next(self.replies)

    return Scripted


@pytest.mark.parametrize("prompts", [TEXT, MESSAGES], ids=["text", "chat"])
@pytest.mark.parametrize(("family", "tuned"), [("gpt2", True), ("qwen3", True), ("gemma2", True), ("lfm2", False)])
@torch.no_grad()
def test_what_is_sampled_is_what_is_scored(family, tuned, prompts):
    model = build(family)
    episodes = play(model=model, prompts=prompts, tuned=tuned)
    assert {len(episode.steps) for episode in episodes} >= {1, 3}
    sampled = torch.tensor([logprob for e in episodes for step in e.steps for logprob in step.logprobs])
    torch.testing.assert_close(sampled, torch.cat([naive_scores(model, e)[0] for e in episodes]), atol=1e-4, rtol=0)
    torch.testing.assert_close(sampled, make_network(model, tuned)(episodes).logprobs, atol=1e-4, rtol=0)
    # Special tokens vanish from the text, so tokenising that again would give other ids.
    assert any(TOKENIZER.encode(step.action) != list(step.action_ids[:-1]) for e in episodes for step in e.steps)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_the_split_changes_no_episode(on_backend, backend, family):
    def tokens(**options):
        return [episode.context_ids for episode in play(model=model, prompts=MESSAGES, **options)]

    model = build(family)
    expected = tokens(tuned=False)
    on_backend(backend)
    for options in [{}, {"token_budget": 25}, {"cache_bytes": 1}, {"cache_bytes": 6e4}, {"cache_bytes": 1.5e5}]:
        assert tokens(**options) == expected, options
    assert tokens(limits=EpisodeLimits(concurrency=1)) == expected


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_earlier_turns_are_not_prefilled_again(on_backend, backend):
    on_backend(backend)
    model = build("llama")
    fed = count_fed(model.get_input_embeddings())
    episodes = play(replying(*[StepResult("c" * 20)] * 8), model, ["d" * 50])
    once = 50 + sum(len(episode.context_ids) for episode in episodes)
    assert [len(episode.steps) for episode in episodes] == [8] * 4
    assert sum(shape.numel() for shape in fed) < 1.2 * once


def test_each_turn_has_its_own_random_numbers():
    model = build("llama")
    torch.nn.init.zeros_(model.lm_head.weight)
    (episode,) = play(replying(*[StepResult("c")] * 8), model, ["d"], size=1)
    assert len({step.action_ids[0] for step in episode.steps}) > 2


@pytest.mark.parametrize(
    ("replies", "settings", "reason", "turns"),
    [
        ([StepResult("c"), StepResult(None, done=True)], {}, StopReason.DONE, 2),
        ([StepResult("c")] * 9, {"limits": EpisodeLimits(max_turns=3)}, StopReason.MAX_TURNS, 3),
        ([StepResult("c" * 20)] * 9, {"max_tokens": 40}, StopReason.MAX_TOKENS, 2),
        ([StepResult("c"), StepResult("c" * 600)], {}, StopReason.OBSERVATION_TOO_LONG, 2),
        (
            [StepResult("c" * 6), StepResult("c" * 7)],
            {"limits": EpisodeLimits(max_observation_tokens=6)},
            StopReason.OBSERVATION_TOO_LONG,
            2,
        ),
        ([StepResult("c"), "no StepResult"], {}, StopReason.ENVIRONMENT_ERROR, 2),
    ],
)
def test_why_an_episode_ends(replies, settings, reason, turns):
    for episode in play(replying(*replies), prompts=["abc"], **settings):
        assert (episode.stop_reason, len(episode.steps)) == (reason, turns)
        assert len(episode.prompt_ids + episode.context_ids) <= settings.get("max_tokens", 500)
        assert episode.action_mask[-1]


@pytest.mark.parametrize("tuned", [True, False])
def test_the_last_turn_gets_what_room_is_left(tuned):
    episodes = play(replying(*[StepResult("c")] * 9), build("gpt2", n_positions=16), max_tokens=16, tuned=tuned)
    assert max(len(episode.prompt_ids + episode.context_ids) for episode in episodes) == 16


def test_rewards_land_on_their_turns():
    replies = StepResult("c", 0.5), StepResult("d", -2.0, turn_id="second"), StepResult("e", 1.0, done=True)
    for episode in play(replying(*replies)):
        assert [(step.turn_index, step.reward) for step in episode.steps] == [(0, 0.5), ("second", -2.0), (2, 1.0)]
        assert [step.observation for step in episode.steps] == [episode.prompt, "c", "d"]
        assert (episode.final_observation, episode.total_reward) == ("e", -0.5)
        assert episode.rewards == {"environment": -0.5}


@pytest.mark.parametrize(("penalty", "total"), [(None, None), (-3.0, -2.5)])
def test_a_failed_episode_is_unscored_or_penalised(penalty, total):
    for episode in play(replying(StepResult("c", 0.5)), limits=EpisodeLimits(failure_reward=penalty)):
        assert episode.total_reward == total
        assert "StopIteration" in episode.error


def test_a_group_shares_its_seed_and_opening():
    class Seeded(Echo):
        def reset(self, row, seed):
            super().reset(row, seed)
            return row["prompt"] + "".join("abcdefgh"[int(digit)] for digit in f"{seed:o}")

    episodes = play(Seeded, prompts=["c", "c"])
    assert [len({episode.prompt for episode in part}) for part in (episodes[:4], episodes[4:], episodes)] == [1, 1, 2]
    assert all(TOKENIZER.decode(episode.prompt_ids) == episode.prompt for episode in episodes)


def test_an_opening_that_leaves_no_room_fails_its_episode_alone():
    long, short = play(prompts=["c" * 20, "c"], size=1, max_tokens=20)
    assert (long.stop_reason, long.steps, long.total_reward) == (StopReason.OBSERVATION_TOO_LONG, (), None)
    assert short.total_reward is not None


def test_a_prompt_that_leaves_no_room_is_refused():
    batch = Observation.from_samples([Sample("long", "c" * 20)], CHAT)
    with pytest.raises(LitRLError, match="'long' leaves no room"):
        EpisodeLoop(make_sampler(build("llama")), CHAT, Sampling(5), 20).play(batch, [0], 1, lambda group: (0,))


def test_a_tools_reward_lands_on_the_turn_that_called_it_whatever_it_echoes():
    def shout(word: str) -> StepResult:
        """Say it louder."""
        return StepResult(word.upper(), reward=2.0)

    class Script:
        def submit(self, request):
            self.episode = request.episode

        def poll(self):
            ids = (*tokenizer.encode(next(turns)), tokenizer.convert_tokens_to_ids("<|im_end|>"))
            return Progress([Completion(self.episode, ids, (0.0,) * len(ids), None, StopReason.STOP_TOKEN, 0)], 0, 0)

        def forget(self, episode):
            pass

    tokenizer, limits = make_tokenizer(), EpisodeLimits()
    turns = iter([r'<tool_call>{"name": "shout", "arguments": {"word": "hey\ud83d"}}</tool_call>', "done"])
    chat = ChatFormat(tokenizer)
    with EnvironmentPool(Tools([shout]), limits, chat) as pool:
        batch = Observation.from_samples([Sample(0, MESSAGES[0])], chat)
        (episode,) = EpisodeLoop(Script(), chat, Sampling(99), 5000, limits, pool).play(
            batch, [0], 1, lambda group: (0,)
        )
    call, answer = episode.steps
    assert list(episode.action_rewards) == [0.0] * (len(call.action_ids) - 1) + [2.0] + [0.0] * len(answer.action_ids)
    assert "HEY?" in chat.decode(answer.observation_ids)
