"""The same ids with other media are another input, with which nothing is shared past the media's start."""

import pytest

from lit_rl import Observation, Sample, Sampling
from lit_rl.backends.tree import PrefixTree
from lit_rl.models.packing import Pack
from lit_rl.types import Media, ModelInput
from tests.support.episodes import play_batch
from tests.support.networks import build
from tests.support.sampling import CHAT, count_fed, make_sampler

IDS = (5, 6, 7, 7, 7, 8, 9)


def with_picture(digest):
    return ModelInput(IDS, (Media(2, 3, digest),))


def test_a_tree_branches_where_the_media_differ():
    tree = PrefixTree([with_picture(1), with_picture(0), with_picture(1), ModelInput(IDS)])
    assert [tuple(tree.ids[path]) for path in tree.paths] == [IDS] * 4
    assert [len({path[place] for path in tree.paths}) for place in range(len(IDS))] == [1, 1, 3, 3, 3, 3, 3]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(("backend", "tuned"), [("cpu", True), ("portable", True), ("portable", False)])
def test_neither_sampling_nor_scoring_takes_one_prompt_for_another(on_backend, backend, tuned):
    on_backend(backend)

    def tokens_run(*digests):
        model = build("llama")
        fed = count_fed(model.get_input_embeddings())
        batch = Observation([Sample(row, "a") for row in range(2)], CHAT, [*map(with_picture, digests)])
        episodes = play_batch(make_sampler(model, tuned), batch, Sampling(1), group_size=2)
        return sum(shape.numel() for shape in fed), len(Pack(episodes).packed.tree.ids)

    (sampled, scored), (sampled_apart, scored_apart) = tokens_run(1, 1), tokens_run(1, 2)
    assert sampled_apart - sampled >= 4
    assert (scored, scored_apart) == (7, 12)
