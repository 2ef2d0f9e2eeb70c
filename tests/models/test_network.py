"""Both paths against the model's own forward on one unpadded episode at a time."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rl.backends.cpu import Cpu, arena, blocks
from lit_rl.backends.cpu.kernels import can_build
from lit_rl.backends.cpu.softmax import SmallHead
from lit_rl.backends.portable import attention
from lit_rl.backends.portable.head import Head
from tests.support.naive import CPU, assert_same_gradient, gradients, make_network, random_episodes, with_random_parents
from tests.support.networks import TUNED, VOCABULARY, assert_matches_naive, assert_mixed_precision_is_close, build
from tests.support.tiny import FEW_CHARACTERS, make_tokenizer


@pytest.mark.parametrize(("turns", "temperature"), [(1, 1.0), (3, 0.7)])
@pytest.mark.parametrize("family", [*TUNED, "lfm2"])
def test_scores_and_gradients(family, turns, temperature):
    assert_matches_naive(build(family), random_episodes(VOCABULARY, turns), [True, False], temperature)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_each_turn_is_scored_in_the_context_that_it_had(family):
    episodes = with_random_parents(random_episodes(VOCABULARY, turns=5))
    assert {step.parent for episode in episodes for step in episode.steps} >= {None, -1, 0, 1}
    assert_matches_naive(build(family), episodes, [True, False])


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "gemma2", "phi"])
def test_scores_and_gradients_on_the_portable_back_end(monkeypatch, on_backend, family):
    on_backend("portable")
    monkeypatch.setattr(Head, "chunk_logits", 400)
    monkeypatch.setattr(attention, "BLOCK_TOKENS", 9)
    assert_matches_naive(build(family), random_episodes(VOCABULARY, 3), [True], 0.7)


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_batched_t5_is_unbatched_t5(temperature):
    assert_matches_naive(build("t5"), random_episodes(VOCABULARY), [False], temperature)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3", "gemma2", "lfm2", "t5"])
def test_the_pad_token_may_be_the_eos_token(family):
    tokenizer = make_tokenizer(FEW_CHARACTERS, pad_token="<eos>")
    episodes = random_episodes(3, prompts=(6, 2))
    assert all(tokenizer.eos_token_id in episode.prompt_ids + episode.action_ids for episode in episodes[1:3])
    assert_matches_naive(build(family, tokenizer), episodes, [False] if family == "t5" else [True, False])


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi"])
@pytest.mark.parametrize(("chunk", "block"), [(1, 1), (400, 9)])
def test_small_head_chunks_and_attention_blocks(monkeypatch, family, chunk, block):
    monkeypatch.setattr(SmallHead, "chunk_logits", chunk)
    monkeypatch.setattr(attention, "BLOCK_TOKENS", block)
    assert_matches_naive(build(family), random_episodes(VOCABULARY, turns=2), [True], temperature=1.3)


@pytest.mark.parametrize("allowance", [-1000, 1000])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_fused_blocks_whatever_they_keep_and_wherever(monkeypatch, family, allowance):
    monkeypatch.setitem(blocks.ACTIVATIONS_A_WEIGHT, torch.float32, allowance)
    monkeypatch.setattr(arena, "SMALL_BYTES", 1)
    model = build(family, attention_bias=True, mlp_bias=True, tie_word_embeddings=family == "qwen3")
    episodes = random_episodes(VOCABULARY, turns=2)
    assert any(model.model.embed_tokens.padding_idx in episode.prompt_ids for episode in episodes)
    assert_matches_naive(model, episodes, [True])
    assert all(blocks.fused_block(block, Cpu(CPU)) for block in model.model.layers) == can_build()  # even by now


def test_a_layer_may_have_fewer_heads_than_the_config_says():
    model = build("llama")
    attention = model.model.layers[0].self_attn
    attention.q_proj, attention.k_proj, attention.v_proj = (nn.Linear(32, width) for width in (16, 8, 8))
    attention.o_proj = nn.Linear(16, 32)
    assert_matches_naive(model, random_episodes(VOCABULARY), [True])


@pytest.mark.parametrize("frozen", ["embed_tokens", "lm_head", "norm", "k_proj", "bias", "layers.0"])
def test_frozen_weights_get_no_gradient_and_the_rest_add_up(frozen):
    model, found = build("qwen3", attention_bias=True, tie_word_embeddings=False), []
    for name, weight in model.named_parameters():
        weight.requires_grad_(frozen not in name)
    for tuned in (True, False):
        model.zero_grad()
        for seed in (0, 1):
            make_network(model, tuned)(random_episodes(VOCABULARY, seed=seed)).logprobs.sum().backward()
        assert all((weight.grad is not None) == weight.requires_grad for weight in model.parameters())
        found.append(gradients(model))
    assert_same_gradient(*found)


@pytest.mark.parametrize("part", ["model.embed_tokens", "model.layers.0.input_layernorm", "lm_head"])
def test_a_computed_weight_passes_its_gradient_on(part):
    model = build("llama", tie_word_embeddings=False)
    parametrize.register_parametrization(model.get_submodule(part), "weight", nn.Tanh())
    assert_matches_naive(model, random_episodes(VOCABULARY), [True])


def test_a_pruned_embedding_still_learns():
    model = build("llama", tie_word_embeddings=False)
    prune.l1_unstructured(model.model.embed_tokens, "weight", amount=0.5)
    assert_matches_naive(model, random_episodes(VOCABULARY), [True])


def test_a_hook_on_a_weight_gets_its_gradient():
    model, episodes = build("llama", tie_word_embeddings=True), random_episodes(VOCABULARY)
    make_network(model, True)(episodes).logprobs.sum().backward()
    expected = gradients(model)
    model.zero_grad()
    for weight in model.parameters():
        weight.register_hook(torch.neg)
    (-make_network(model, True)(episodes).logprobs.sum()).backward()
    assert_same_gradient(gradients(model), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])  # the kernels take only the first
def test_mixed_precision_gives_nearly_the_same_gradient(family, dtype):
    assert_mixed_precision_is_close(family, dtype)


def test_a_prompt_may_come_back_after_another():
    episodes = random_episodes(VOCABULARY, turns=2)
    assert_matches_naive(build("llama"), episodes[::2] + episodes[1::2], [True, False])


def test_recomputing_activations_changes_nothing():
    assert_matches_naive(build("llama"), random_episodes(VOCABULARY, turns=2), [True, False], recompute=True)


@pytest.mark.parametrize("score", ["logprobs", "entropy"])
def test_either_score_has_its_gradient_without_the_other(score):
    model, episodes, found = build("gemma2"), random_episodes(VOCABULARY), []
    for tuned in (True, False):
        model.zero_grad()
        getattr(make_network(model, tuned)(episodes, 0.7, entropy=score == "entropy"), score).sum().backward()
        found.append(gradients(model))
    assert_same_gradient(*found)


def test_the_value_head_starts_at_zero():
    scores = make_network(build("llama"), True, value_head=True)(random_episodes(VOCABULARY), logprobs=False)
    assert scores.logprobs is None
    assert not scores.values.any()


def test_the_model_works_as_usual_afterwards():
    model, ids = build("llama"), torch.tensor([[5, 6, 7]])
    before = model(ids).logits
    make_network(model, True)(random_episodes(VOCABULARY))
    assert torch.equal(model(ids).logits, before)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_prompt_runs_once_for_its_group(family):
    model, episodes, fed = build(family), random_episodes(VOCABULARY, prompts=(30, 30), group_size=4), []
    reader = model.get_encoder() if family == "t5" else model
    reader.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    make_network(model, tuned=family == "llama")(episodes)
    continuations = sum(len(episode.context_ids) for episode in episodes)
    assert 60 <= (fed[0] if family == "t5" else sum(fed)) <= 60 + (0 if family == "t5" else continuations)


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_tokens_by_vocabulary_never_exists(monkeypatch, family):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    monkeypatch.setattr(SmallHead, "chunk_logits", 8 * 4000)
    model, episodes = (
        build(family, vocab_size=4000, block_auto_adjust_ff_dim=False),
        random_episodes(4000, group_size=12),
    )
    assert sum(len(episode.action_ids) for episode in episodes) > 4 * model.config.hidden_size
    with Largest() as largest:
        scores = make_network(model, True)(episodes, entropy=True)
        (scores.logprobs + scores.entropy).sum().backward()
    assert largest.size == model.get_output_embeddings().weight.numel()
