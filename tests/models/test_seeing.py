"""Passes with pictures, scored and sampled, against transformers' own forward. A model's processor is its own."""

from dataclasses import replace
from functools import cache
from itertools import count

import pytest
import torch

from lit_rl import Episode, Sample, Sampling, Step
from lit_rl.backends.portable.cache import PagedCache
from lit_rl.chat import ChatFormat, Processor
from lit_rl.models.layers import cached_bytes, has_states
from lit_rl.models.towers import without_towers
from lit_rl.models.vision import FAMILIES, vision_of, with_vision
from lit_rl.samplers import Request, batching
from lit_rl.types import Media, ModelInput, Picture
from tests.support import vision
from tests.support.naive import assert_same_gradient, gradients, make_network
from tests.support.sampling import count_fed, make_sampler
from tests.support.tiny import FEW_CHARACTERS

pytestmark = pytest.mark.filterwarnings("error:.*slow:lit_rl.LitRLWarning")  # a fallback gives right results too

WIDE, OTHER, TALL = (Picture.from_image(vision.make_image(*each)) for each in [(0,), (1,), (2, (16, 32))])
QUICK = "Idefics3", "Gemma 3"
EVERY_FAMILY = [
    pytest.param(*each.values, marks=[*each.marks, *[pytest.mark.slow] * (each.values[0] not in QUICK)])
    for each in vision.FAMILY_PARAMS
]


class Case:
    def __init__(self, name):
        self.tokenizer = vision.make_tokenizer(name, FEW_CHARACTERS)
        self.processor = Processor(vision.make_processor(name, self.tokenizer))
        self.model = with_vision(without_towers(vision.make_model(name, self.tokenizer)), self.processor)
        self.placeholder = self.model.config.image_token_id
        for key, weight in self.model.named_parameters():
            if key.endswith("A_log"):  # as drawn, a hybrid's state would forget within a token or two
                weight.data.fill_(-3)

    def input(self, *parts):
        """Join tokens and pictures."""

        def piece(part):
            if isinstance(part, int):
                return ModelInput((part,))
            ids = self.processor.ids(part)
            return ModelInput(ids, (Media(0, len(ids), part.digest, part),))

        return sum(map(piece, parts), ModelInput(()))

    def episode(self, prompt, action, observation=(), second=()):
        opening, seen = self.input(*prompt), self.input(*observation)
        later = [Step(1, observation_ids=seen.ids, observation_media=seen.media, action_ids=second)] if second else []
        return Episode(
            Sample(0, ""), 0, "", opening.ids, (Step(0, action_ids=action), *later), prompt_media=opening.media
        )

    @property
    def episodes(self):
        """Equal tokens with other pictures, first and later, sampled placeholders, two pictures in a row, and none."""
        mark = self.placeholder
        return [
            self.episode((5, WIDE, 6), (7, 8), (9, TALL, 5), (6, 7)),
            self.episode((5, WIDE, 6), (7, 8), (9, WIDE, 5), (6, 7)),
            self.episode((5, WIDE, 6), (7, 8), (9, OTHER, 5), (6, 7)),
            self.episode((5, OTHER, 6), (7, 8), (9, 5), (6, 7)),
            self.episode((5, WIDE, 6), (mark, mark, 7), (TALL, 5), (mark, 7)),
            self.episode((TALL, 5, WIDE, 6), (7, 9)),
            self.episode((5, 6), (mark, 8), (9, WIDE, 5), (6,)),
            self.episode((5, 6), (7, 8)),
        ]

    def expected(self, episodes):
        return vision.own_logprobs(self.model, self.processor.hf, episodes)


case_of = cache(Case)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def assert_scores_as_its_own_forward(case, paths, episodes=None, **options):
    episodes = episodes or case.episodes
    case.model.zero_grad()
    expected = case.expected(episodes)
    mix = torch.randn(len(expected), generator=torch.Generator().manual_seed(0))
    (mix * expected).sum().backward()
    expected_gradient = gradients(case.model)
    for tuned in paths:
        case.model.zero_grad()
        found = make_network(case.model, tuned, **options)(episodes).logprobs
        (mix * found).sum().backward()
        assert_close(found, expected)
        assert_same_gradient(gradients(case.model), expected_gradient)


def play(case, episodes, tuned=True, pauses=False, **options):
    """Sample each episode's turns anew, after its own observations. Give the episodes, with the sampler's numbers."""
    sampler, chat = make_sampler(case.model, tuned, **options), ChatFormat(case.tokenizer)
    played, polls = [replace(episode, steps=()) for episode in episodes], count()

    def submit(row):
        done = played[row]
        given = done.input + episodes[row].steps[len(done.steps)].observation_input
        context = given.ids[len(done.prompt_ids) :]
        sampler.submit(Request((row,), done.prompt_ids, context, Sampling(5), chat, media=given.media))

    for row in range(len(episodes)):
        submit(row)
    while any(len(done.steps) < len(episode.steps) for done, episode in zip(played, episodes, strict=True)):
        if pauses and next(polls) % 3 == 2:  # as for an update, with max_staleness
            turns = sampler.pause()
            sampler.update_weights(sampler._policy, 8)
            sampler.resume(turns)
        for turn in sampler.poll().completions:
            (row,) = turn.episode
            step = replace(episodes[row].steps[len(played[row].steps)], action_ids=turn.tokens, logprobs=turn.logprobs)
            played[row] = replace(played[row], steps=(*played[row].steps, step))
            submit(row) if len(played[row].steps) < len(episodes[row].steps) else sampler.forget(turn.episode)
    return played


@torch.no_grad()
def assert_samples_as_its_own_forward(case, episodes=None, **options):
    played = play(case, episodes or case.episodes, **options)
    found = torch.tensor([logprob for episode in played for step in episode.steps for logprob in step.logprobs])
    assert_close(found, case.expected(played))
    return played


def test_every_family_that_sees_has_a_tiny_model():
    tiny = {sight.family.outer_type for sight in vision.FAMILIES.values()}
    assert tiny == {kind for kinds in FAMILIES.values() for kind in kinds}


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_scores_and_gradients_are_those_of_the_models_own_forward(name):
    case = case_of(name)
    assert_scores_as_its_own_forward(case, (True, False))
    with torch.no_grad():
        first, later = case.expected(case.episodes[1:4]).view(3, 4)[:, [0, 3]].T
    assert (first[0] - first[2]).abs() > 1e-3  # So the pictures matter,
    assert (later[0] - later[1]).abs() > 1e-3  # and so do the later ones.


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_picture_of_one_pixel_is_seen(name):
    """It comes twice, since transformers' own Mistral 3 fails on a single image token."""
    case, dot = case_of(name), Picture.from_image(vision.make_image(3, (1, 1)))
    assert_scores_as_its_own_forward(case, [True], [case.episode((5, dot, 6, dot, 5), (7, 8))])


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", EVERY_FAMILY)
@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "plain"])
def test_what_is_sampled_is_what_the_models_own_forward_gives(name, tuned):
    assert_samples_as_its_own_forward(case_of(name), tuned=tuned)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_small_passes_pauses_drafts_and_a_small_cache_change_nothing(name, monkeypatch, on_backend):
    """A pass is shorter than a picture, and episodes step aside and are prefilled again."""
    case, evicted, evict = case_of(name), [], batching.Batcher._evict
    usual = assert_samples_as_its_own_forward(case, token_budget=5, steps=1, pauses=True)
    on_backend("portable")
    monkeypatch.setattr(batching.Batcher, "_evict", lambda self, key: evicted.append(key) or evict(self, key))
    monkeypatch.setattr(batching, "HEADROOM_TOKENS", 0)
    monkeypatch.setattr(PagedCache, "page_tokens", 2)
    room = cached_bytes(case.model.config, 4) * 2 * len(usual[0].input) * (4 if has_states(case.model.config) else 1)
    tight = assert_samples_as_its_own_forward(case, token_budget=7, steps=1, draft_tokens=2, cache_bytes=room)
    assert [episode.action_ids for episode in tight] == [episode.action_ids for episode in usual]
    assert evicted or has_states(case.model.config)  # A hybrid runs out of slots first, and so its turns wait.


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", ["Gemma 3", pytest.param("Gemma 4 MoE", marks=vision.needs_torchvision)])
def test_a_two_way_picture_may_come_in_mid_rollout_and_at_the_end_of_a_block(name, monkeypatch):
    case = case_of(name)
    assert_samples_as_its_own_forward(case, case.episodes[-2:] * 3)  # The CPU's cache gives way to pages.
    monkeypatch.setattr("lit_rl.backends.portable.attention.BLOCK_TOKENS", 8)
    assert_scores_as_its_own_forward(case, [True], case.episodes[:2], recompute=True)
    monkeypatch.setattr("lit_rl.backends.portable.attention.MOST_SCORES", 256)
    assert_scores_as_its_own_forward(case, [True], case.episodes[:1])


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    "name",
    ["Gemma 3", *(pytest.param(x, marks=vision.needs_torchvision) for x in ("Gemma 4 MoE", "Qwen3-VL", "Qwen3.5"))],
)
def test_on_the_cuda_back_end(name, on_backend):
    """A picture lies across the edge of one of flex's squares, and across that of a prefill's pass."""
    on_backend("cuda")
    case = case_of(name)
    episodes = [case.episode((*[5, 6, 7] * 41, WIDE, 6), (7, 8), (9, TALL, 5), (6, 7)), case.episodes[-1]]
    assert_scores_as_its_own_forward(case, [True], episodes)
    assert_samples_as_its_own_forward(case, episodes, cache_bytes=2e6)


@pytest.mark.usefixtures("unchecked")
def test_a_groups_picture_is_prefilled_once_and_a_turn_goes_on_from_the_last():
    case = Case("Idefics3")
    fed = count_fed(case.model.get_input_embeddings())
    played = play(case, [case.episode((5, WIDE, 6), (7,), (9, 5), (6,))] * 4)
    opening = len(played[0].prompt_ids) - 1
    assert sum(shape.numel() for shape in fed) <= 1 + opening + sum(e.context_length + 2 for e in played)


@pytest.mark.usefixtures("unchecked")
@torch.no_grad()
def test_keys_are_not_kept_for_equal_tokens_with_another_picture():
    """An agent may send its history again with a new screenshot in it."""
    case = case_of("Idefics3")
    sampler, chat = make_sampler(case.model), ChatFormat(case.tokenizer)
    for picture in (WIDE, OTHER):
        given = case.input(5, 6, 7, picture, 8)
        sampler.submit(Request((0,), given.ids[:2], given.ids[2:], Sampling(1), chat, media=given.media))
        (turn,) = sampler.poll().completions
        expected = vision.own_logits(case.model, case.processor.hf, given)[-1].log_softmax(0)[turn.tokens[0]]
        assert turn.logprobs[0] == pytest.approx(expected.item(), abs=1e-4)


def test_a_tower_that_is_read_at_a_hidden_state_gives_the_same_features_in_a_second_run():
    own = vision_of(case_of("LLaVA").model)
    first = own.features(WIDE).vectors
    own.release()
    assert torch.equal(own.features(WIDE).vectors, first)
