from itertools import groupby, product

from hypothesis import given
from hypothesis import strategies as st

from lit_rl import Episode, Sample, Step
from lit_rl.backends.tree import PrefixTree
from lit_rl.models.packing import fill_micro_batches
from lit_rl.types import ModelInput
from tests.support.naive import random_episodes, with_random_parents


@given(st.integers(0, 100), st.integers(1, 120), st.booleans(), st.booleans())
def test_micro_batches_hold_each_episode_once_and_keep_the_budget(seed, budget, packed, branching):
    episodes = random_episodes(50, turns=3, prompts=(20, 2, 9, 9), seed=seed)
    episodes = with_random_parents(episodes, seed) if branching else episodes
    rows = [row for row in range(len(episodes)) if row != seed % 12]
    batches = fill_micro_batches(episodes, rows, budget, packed)
    assert sorted(row for batch in batches for row in batch) == rows
    for batch in batches:
        members = [episodes[row] for row in batch]
        sequences = [each.prompt_ids + each.context_ids for episode in members for each in episode.sequences]
        if packed:
            prompts = sum(len(prompt) for prompt, _ in groupby(episode.prompt_ids for episode in members))
            tokens = prompts + sum(len(episode.context_ids) for episode in members)
            assert len(PrefixTree([*map(ModelInput, sequences)]).ids) <= tokens
        else:
            tokens = len(sequences) * max(map(len, sequences))
        assert tokens <= budget or len(batch) == 1


@given(st.lists(st.lists(st.integers(0, 2), max_size=6).map(tuple), min_size=1, max_size=8), st.integers(1, 5))
def test_a_tree_has_each_prefix_once_and_a_token_sees_just_its_own_prefixes(sequences, unit):
    tree = PrefixTree([*map(ModelInput, sequences)])
    prefixes = sorted({sequence[:stop] for sequence in sequences for stop in range(1, len(sequence) + 1)})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert [prefixes[place] for place in path] == [sequence[: depth + 1] for depth in range(len(sequence))]
    tree.pad(unit)
    prefixes += [(-place,) for place in range(1, 1 + -len(prefixes) % unit)]
    assert tree.ids.tolist() == [max(0, prefix[-1]) for prefix in prefixes]
    assert tree.positions.tolist() == [len(prefix) - 1 for prefix in prefixes]
    for (q, query), (k, key) in product(enumerate(prefixes), repeat=2):
        assert (k <= q < tree.ends[k]) == (query[: len(key)] == key)


def test_what_fits_runs_at_once():
    episodes = random_episodes(50)
    assert len(fill_micro_batches(episodes, range(len(episodes)), 1000, packed=True)) == 1


def test_a_group_is_split_where_the_padding_would_cost_more_than_its_prompt():
    step = Step(0, action_ids=(1,) * 45)
    episodes = [Episode(Sample(0, ""), group, "", (group,) * 10, (step,)) for group in (0, 0, 0, 1, 1, 1)]
    assert fill_micro_batches(episodes, range(6), 256, packed=True) == [[0, 1, 2], [3, 4, 5]]
    assert fill_micro_batches(episodes, range(6), 256, packed=True, unit=128) == [[0, 1, 2, 3, 4], [5]]
