import pickle
from dataclasses import FrozenInstanceError

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.plugins import HalfPrecision

from lit_rl import LitRLError, Observation, Sample
from tests.support.tiny import make_tokenizer

TOKENIZER = make_tokenizer()


def observe(*prompts, tokenizer=TOKENIZER, **options):
    return Observation.from_samples([Sample(i, prompt) for i, prompt in enumerate(prompts)], tokenizer, **options)


@given(st.lists(st.text("abc ", min_size=1, max_size=8), min_size=1, max_size=4))
def test_prompts_are_padded_as_the_tokenizer_pads_on_the_left(prompts):
    expected = make_tokenizer()(prompts, padding=True, padding_side="left", return_tensors="pt")
    observation = observe(*prompts)
    assert torch.equal(observation.prompt_ids, expected["input_ids"])
    assert torch.equal(observation.prompt_mask, expected["attention_mask"].bool())
    assert observation.prompt_text == tuple(prompts)
    assert observation.context_ids.shape == (len(prompts), 0)


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 20), max_size=3)] * 2), max_size=4))
def test_updates_keep_all_padding_on_the_left(updates):
    observation = observe("abc", "a")
    for update in updates:
        observation = observation.update(update)
    for row in range(2):
        actions = [tuple(update[row]) for update in updates if update[row]]
        context = [token for action in actions for token in action]  # which may hold the pad token, 0
        ids, mask = observation.input_ids[row], observation.attention_mask[row]
        assert ids[mask].tolist() == [*observation.prompt_tokens(row), *context]
        assert mask.tolist() == sorted(mask.tolist())
        assert observation.context_ids[row, observation.context_mask[row]].tolist() == context
        assert observation.action_history[row] == tuple(actions)


def test_update_takes_a_token_a_row_and_leaves_the_original_alone():
    before = observe("abc", "a")
    after = before.update(torch.tensor(TOKENIZER.convert_tokens_to_ids(["x", "y"])))
    assert (before.context_text, after.context_text) == (("", ""), ("x", "y"))
    with pytest.raises(LitRLError, match="each of 2 rows"):
        before.update([1])


def test_it_is_immutable():
    observation = observe("abc")
    with pytest.raises(FrozenInstanceError):
        observation.samples = ()
    observation.prompt_ids.zero_()
    assert observation.prompt_ids.all()


def test_an_encoder_decoder_context_starts_with_the_start_token():
    observation = observe("abc", "a", decoder_start_token_id=0)
    assert observation.context_ids.tolist() == [[0], [0]]
    assert observation.context_mask.all()
    assert observation.update([7, 8]).context_ids.tolist() == [[0, 7], [0, 8]]


def test_a_tokenizer_without_a_pad_token_is_left_as_it_was():
    tokenizer = make_tokenizer(pad_token=None)
    observation = observe("ab<eos>", "a", tokenizer=tokenizer)
    assert observation.prompt_mask.tolist() == [[True] * 3, [False, False, True]]
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "right")


def test_it_carries_references_and_metadata_through_pickling():
    original = Observation.from_samples([Sample("s", "ab", ["c"], {"level": 1})], TOKENIZER).update([9])
    copy = pickle.loads(pickle.dumps(original))
    assert (copy.prompts, copy.references, copy.metadata) == (("ab",), (["c"],), ({"level": 1},))
    torch.testing.assert_close(copy.to_dict(), original.to_dict())


def test_tensors_ignore_the_default_device():
    with torch.device("meta"):
        assert {tensor.device.type for tensor in observe("ab").update([7]).to_dict().values()} == {"cpu"}


def test_true_precision_passes_it_through():
    observation = observe("ab")
    assert HalfPrecision("bf16-true").convert_input(observation) is observation
