import multiprocessing
import sys

import psutil
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_rl import LitRLError, Observation, Sample, Sampling, StopReason
from lit_rl.chat import ChatFormat
from lit_rl.envs import EpisodeLimits, StepResult, Tools
from tests.support.episodes import TEXT, play, play_batch, replying
from tests.support.naive import make_network, naive_scores
from tests.support.networks import build
from tests.support.runs import TOKENIZER
from tests.support.sampling import CHAT, Echo, count_fed, make_sampler
from tests.support.templates import OWN_FORMAT
from tests.support.tiny import make_tokenizer
from tests.support.turns import Script

pytestmark = pytest.mark.usefixtures("unchecked")

MESSAGES = [[{"role": "user", "content": text}] for text in TEXT]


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


@pytest.mark.parametrize("family", ["gpt2", pytest.param("gemma2", marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("portable", marks=pytest.mark.slow)])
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
def test_a_failed_episode_is_forfeited_and_waits_for_its_floor_unless_it_has_a_penalty(penalty, total):
    for episode in play(replying(StepResult("c", 0.5)), limits=EpisodeLimits(failure_reward=penalty)):
        assert (episode.forfeited, episode.total_reward) == (True, total)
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
        play_batch(make_sampler(build("llama")), batch, Sampling(5), positions=20)


def test_tools_whose_calls_cannot_be_read_are_refused_before_sampling():
    def shout(word: str):
        """Shout."""

    chat = ChatFormat(make_tokenizer(chat_template=OWN_FORMAT))
    batch = Observation.from_samples([Sample(0, "a")], chat)
    with pytest.raises(LitRLError, match="response_template"):  # As with OpenEnv, the tools are unknown until reset.
        play_batch(Script([]), batch, Sampling(), environment=lambda: Tools([shout])())


def test_a_tools_reward_lands_on_the_turn_that_called_it_whatever_it_echoes():
    def shout(word: str) -> StepResult:
        """Say it louder."""
        return StepResult(word.upper(), reward=2.0)

    turns = [r'<tool_call>{"name": "shout", "arguments": {"word": "hey\ud83d"}}</tool_call>', "done"]
    chat = ChatFormat(make_tokenizer())
    batch = Observation.from_samples([Sample(0, MESSAGES[0])], chat)
    script = Script(turn + "<|im_end|>" for turn in turns)
    (episode,) = play_batch(script, batch, Sampling(99), environment=Tools([shout]))
    call, answer = episode.steps
    assert list(episode.action_rewards) == [0.0] * (len(call.action_ids) - 1) + [2.0] + [0.0] * len(answer.action_ids)
    assert "HEY?" in chat.decode(answer.observation_ids)


PICTURE = [{"role": "user", "content": [{"type": "image"}]}]


@pytest.mark.parametrize(
    ("prompts", "bad", "text"),
    [
        (TEXT, StepResult(MESSAGES[0]), "replied with messages"),
        (MESSAGES, StepResult(PICTURE), "must be a PIL image"),
        (MESSAGES, StepResult([{"role": "user", "content": "c", "tool_calls": [5]}]), "must be a list of objects"),
        (TEXT, StepResult("c", 1.0, turn_id="same"), "step_index 'same'"),
    ],
)
def test_a_reply_that_cannot_be_used_fails_its_episode_alone(prompts, bad, text):
    class Mostly:
        def reset(self, row, seed):
            self.reply = bad if row["prompt"] == prompts[1] else StepResult("c", 1.0)

        def step(self, text):
            return self.reply

    first, failed, last = play(Mostly, prompts=prompts, size=1, limits=EpisodeLimits(2, failure_reward=-3.0))
    assert (first.total_reward, last.total_reward) == (2, 2)
    assert (failed.stop_reason, failed.total_reward) == (StopReason.ENVIRONMENT_ERROR, -3)
    assert text in failed.error


def test_an_opening_that_cannot_be_used_fails_its_episode_alone():
    class Mostly(Echo):
        def reset(self, row, seed):
            super().reset(row, seed)
            return PICTURE if row["prompt"] == "c" else None

    assert [episode.error is None for episode in play(Mostly, size=1)] == [True, False, True]


@pytest.mark.slow
def test_a_long_observation_that_fits_is_not_refused():
    """Each word is one token, however long, so no count of characters could tell."""
    core = Tokenizer(models.WordLevel(TOKENIZER.get_vocab(), unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    chat = ChatFormat(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>"))
    batch = Observation.from_samples([Sample(0, "c")], chat)
    for words, turns in [(300, 2), (305, 1), (900, 1)]:
        limits = EpisodeLimits(max_turns=2, max_observation_tokens=300)
        plan = {"environment": replying(*[StepResult(("d" * 999 + " ") * words)] * 2), "limits": limits}
        (episode,) = play_batch(make_sampler(build("llama")), batch, Sampling(5), positions=500, **plan)
        assert len(episode.steps) == turns


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize("prompts", [pytest.param(TEXT, marks=pytest.mark.slow), MESSAGES], ids=["text", "chat"])
def test_a_huge_observation_is_refused_in_little_memory_and_time(monkeypatch, prompts):
    def capped():
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        episodes = play(replying(StepResult("cd e " * 2_000_000)), prompts=prompts[:1], size=2)
        assert [(e.stop_reason, e.error) for e in episodes] == [(StopReason.OBSERVATION_TOO_LONG, None)] * 2

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    play(size=1)  # so that the fork has no kernels to build
    process = multiprocessing.get_context("fork").Process(target=capped, daemon=True)
    process.start()
    process.join(100)
    process.kill()
    assert process.exitcode == 0
