"""The defaults that follow a card's memory, against a count of the CUDA back end's tensors at real shapes.

The tensors are fake and the blocks uncompiled, so this sees neither Inductor's savings nor the allocator's waste.
"""

import random
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Qwen3Config

from lit_rl import Episode, LoRA, Sample, Sampling, Step
from lit_rl.backends import cuda
from lit_rl.backends.cuda import Cuda, compiler
from lit_rl.backends.tree import PrefixTree
from lit_rl.models import quantization, saving
from lit_rl.models.memory import USABLE, footprint
from lit_rl.models.networks import Networks
from lit_rl.models.origin import ModelOrigin
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.models.saving import Saving
from lit_rl.modules.sizing import USUAL_PROMPT_TOKENS
from lit_rl.samplers import Request, tuned
from lit_rl.samplers.turn import Turn
from lit_rl.types import ModelInput
from tests.support.naive import CPU
from tests.support.runs import fit, make_module
from tests.support.tiny import QWEN3

BF16, PROMPT_TOKENS, NEW_TOKENS = torch.bfloat16, 200, 1024
CHAT = SimpleNamespace(vocabulary_size=151_669)


class Tracker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes, self.held, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor) and not result.is_meta:
                self.note(result.untyped_storage())
        return results

    def note(self, storage):
        if id(storage) not in self.sizes:
            self.sizes[id(storage)] = storage.nbytes()
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self.free, id(storage))

    def free(self, key):
        self.held -= self.sizes.pop(key)

    def peak_of(self, work, *args):
        self.peak = self.held
        work(*args)
        return self.peak


@pytest.fixture
def without_values(monkeypatch):
    """Nothing reads a number, and attention takes the memory of a fused kernel."""

    def fused(query, key, value, *_, **__):
        return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)

    monkeypatch.setattr(compiler, "_compiled", lambda function, device: function)
    monkeypatch.setattr(cuda.attention, "flex_attention", fused)
    monkeypatch.setattr(cuda.cache, "_read", lambda _, __, query, *___: (query.clone(), query[..., 0].float()))
    monkeypatch.setattr("lit_rl.models.networks._can_tune", lambda *_: True)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, *_, **__: self)
    monkeypatch.setattr(tuned, "read_draws", lambda turns, draws: [1] * len(turns))
    # One pass of the prefill takes as much as the next.
    monkeypatch.setattr(cuda.FlexCache, "prefill", lambda *args, usual=cuda.FlexCache.prefill: [next(usual(*args))])


@pytest.fixture
def four_bit_outlines(monkeypatch):
    """An outline's packed layers become bitsandbytes' own, as peft would find them."""
    from bitsandbytes.functional import QuantState

    from lit_rl.models.four_bit import Linear4bit

    def imitate(outline, settings, usual=quantization.imitate):
        usual(outline, settings)
        outline.is_loaded_in_4bit = True
        for layer in outline.modules():
            if type(layer) is torch.nn.Linear and not layer.weight.is_floating_point():
                shape = torch.Size([layer.out_features, layer.in_features])
                scales = torch.empty(shape.numel() // 64, device="cpu")  # untouched, and not counted
                layer.__class__, layer.compute_dtype = Linear4bit, BF16
                layer.quant_state = QuantState(scales, shape, None, 64, "nf4", BF16)
                vars(layer.weight).update(compress_statistics=True, quant_type="nf4")

    monkeypatch.setattr(quantization, "imitate", imitate)


def materialise(model):
    made = {}
    for part in model.modules():
        for store in (part._parameters, part._buffers):
            for name, old in store.items():
                if old is not None and old not in made:
                    made[old] = torch.empty(old.shape, dtype=old.dtype)
                    if store is part._parameters:
                        made[old] = torch.nn.Parameter(made[old], old.requires_grad)
                store[name] = made.get(old)
    return model


def tokens(seed, count):
    return tuple(random.Random(seed).choices(range(10**5), k=count))


@torch.no_grad()
def sample(networks, cache_bytes):
    policy = PolicyCopy(networks.blueprint, networks.backend, BF16, True, cache_bytes)
    policy.refresh()
    decoder, prompts = tuned.TunedDecoder(policy), [tokens(group, PROMPT_TOKENS) for group in range(64)]
    requests = (Request((row,), prompts[row // 8], (), Sampling(NEW_TOKENS), CHAT) for row in range(decoder.most_rows))
    turns = [turn for turn in (Turn(request, set()) for request in requests) if decoder.admit(turn, NEW_TOKENS)]
    decoder.decode(turns, 1)
    policy.release()
    networks.rows = len(turns)


def full_micro_batch(size):
    count, rest = divmod(size - PROMPT_TOKENS, NEW_TOKENS)
    return episodes_of([NEW_TOKENS] * count + [rest])


def episodes_of(lengths):
    steps = [Step(0, action_ids=tokens(row, length)) for row, length in enumerate(lengths)]
    return [Episode(Sample(0, ""), 0, "", tokens(-1, PROMPT_TOKENS), (step,)) for step in steps]


def adamw_after_a_step(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, fused=True)
    for weight in weights:
        state = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[weight] = state | {"step": torch.zeros(())}
    return optimizer


def update(networks, optimizer, episodes, micro_batches=2):
    """The second micro-batch meets the gradients of the first."""
    with torch.no_grad(), networks.reference.scorer(CPU, BF16) as scorer:
        scorer(episodes, 1.0)
    for _ in range(micro_batches):
        networks(episodes, 1.0).logprobs.sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.usefixtures("without_values")
@pytest.mark.parametrize(
    ("size", "layers", "lora", "card", "recompute"),
    [
        ("0.6B", 3, None, 9e9, False),
        pytest.param("0.6B", 28, None, 24e9, False, marks=pytest.mark.slow),
        pytest.param("8B", 36, LoRA(), 40e9, True, marks=pytest.mark.slow),
        pytest.param("8B", 36, LoRA(), 80e9, False, marks=pytest.mark.slow),
    ],
)
def test_the_defaults_fit_the_card_and_the_estimate_is_near(size, layers, lora, card, recompute):
    Qwen3Config(**QWEN3[size] | {"num_hidden_layers": layers}).save_pretrained("model")
    model, backend, free = ModelOrigin("model").outline(lora, BF16), Cuda(CPU), card - 1e9  # less CUDA's own
    needs, longest = footprint(model, autocast=BF16, reference=True), USUAL_PROMPT_TOKENS + NEW_TOKENS
    plan = needs.fill((None, None, None), free, longest)
    backend.micro_batch_tokens, cache_bytes = plan.micro_batch_tokens, plan.cache_bytes
    assert (plan.recompute, plan.micro_batch_tokens >= longest) == (recompute, True)

    with FakeTensorMode(allow_non_fake_inputs=True), Tracker() as tracker:
        networks = Networks(materialise(model), backend=backend, reference=True, recompute=recompute, autocast=BF16)
        optimizer, episodes = adamw_after_a_step(model), full_micro_batch(plan.micro_batch_tokens)
        peaks = tracker.peak_of(sample, networks, cache_bytes), tracker.peak_of(update, networks, optimizer, episodes)

    print(f"{plan}, {networks.rows} rows: counted {peaks}, estimated {needs.peaks(plan, longest)}")
    assert max(peaks) < (USABLE + 0.05) * free
    assert peaks == pytest.approx(needs.peaks(plan, longest), rel=0.2)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("without_values", "four_bit_outlines")
@pytest.mark.parametrize(("length", "card"), [(32_768, 24e9), (131_072, 80e9)])
def test_qlora_of_8b_trains_on_a_long_episode_within_the_card(monkeypatch, length, card):
    longest = PROMPT_TOKENS + length
    Qwen3Config(**QWEN3["8B"] | {"max_position_embeddings": longest}).save_pretrained("model")
    model, backend = ModelOrigin("model").outline(LoRA(base_dtype="nf4"), BF16), Cuda(CPU)
    needs, offloaded = footprint(model, autocast=BF16, reference=True), []
    plan = needs.fill((None, None, None), card - 1e9, longest)
    assert max(needs.peaks(plan, longest)) <= USABLE * (card - 1e9)

    def to_host(tensor):  # whose tensors the tracker could not tell from the device's
        offloaded.append(tensor.nbytes)
        return tensor.shape, tensor.dtype

    monkeypatch.setattr(saving, "_to_host", to_host)
    monkeypatch.setattr(saving, "_from_host", lambda kept: torch.empty(kept[0], dtype=kept[1]).clone())
    with FakeTensorMode(allow_non_fake_inputs=True), Tracker() as tracker:
        networks = Networks(materialise(model), backend=backend, reference=True, autocast=BF16)
        networks.follow(plan)
        peak = tracker.peak_of(update, networks, adamw_after_a_step(model), episodes_of([length]), 1)

    padded = backend.tree(PrefixTree([ModelInput((0,) * longest)])).ids.numel()
    estimate = needs.resident + needs.update + padded * needs.activations[Saving.OFFLOAD]
    print(f"{plan}, {padded} tokens: counted {peak} and {sum(offloaded)} on the host, estimated {estimate}")
    assert 0.75 * estimate < peak < min(estimate, USABLE * (card - 1e9))
    assert 0.75 < sum(offloaded) / needs.on_host(plan, longest) < 1.05


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_a_module_takes_its_defaults_from_the_card_unless_they_are_set(monkeypatch):
    def planned(memory, **settings):
        monkeypatch.setattr("lit_rl.backends.portable.Portable.memory", lambda _: memory)
        module, caches = make_module(**settings), []
        module.poll.append(lambda: caches.append(module._run.sampled_policy.copy.cache_bytes))
        fit(module, max_steps=1)
        return module.networks.backend.micro_batch_tokens, caches[0], module.networks.policy.recompute

    assert planned(None) == (1536, 4e9, False)
    assert planned(1e9) == (512, 5e8, True)
    assert planned(3e9) == (16_384, 2e9, False)
    assert planned(80e9) == (16_384, 4e9, False)  # its episodes could fill no more
    assert planned(1e9, micro_batch_tokens=99, cache_gb=0.1, activation_checkpointing=False) == (99, 1e8, False)


def test_a_run_says_when_the_host_could_not_hold_what_it_would_offload(monkeypatch):
    monkeypatch.setattr("lit_rl.backends.cpu.Cpu.memory", lambda _: 10**9)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1))
    with pytest.warns(match=r"Episodes of 12 tokens would offload .* lower max_new_tokens"):  # the longest prompt has 7
        fit(make_module(), max_steps=1)
