"""The CUDA back end's code, run on a CPU. test_devices.py runs it on a GPU where there is one."""

import random
import re
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_rl import LitRLWarning, LoRA, Sampling
from lit_rl.backends import cuda
from lit_rl.backends.cuda import Cuda, attention, blocks, compiler
from lit_rl.backends.cuda.graphs import Graphs
from lit_rl.backends.tree import PrefixTree
from lit_rl.samplers import LocalSampler
from lit_rl.types import ModelInput
from tests.support.naive import CPU, make_network, random_episodes
from tests.support.networks import VOCABULARY, assert_matches_naive, build
from tests.support.runs import Echo, Run, assert_same, fit, make_data, make_module, tiny
from tests.support.sampling import assert_records_the_models_numbers, limited, requests, sample, tokens_of

slow = pytest.mark.slow
NO_GPU = {cuda.GRAPHS: "they need a GPU"}


@pytest.fixture(autouse=True)
def _on_cuda(on_backend):
    on_backend("cuda")


@pytest.fixture
def strictly(recwarn):
    """A fast path that gives up would still give the right results."""
    yield
    assert not [str(warning.message) for warning in recwarn if "slow" in str(warning.message)]


@pytest.mark.usefixtures("strictly")
@pytest.mark.parametrize("family", ["gemma2", *(pytest.param(name, marks=slow) for name in ("gpt2", "qwen3", "phi"))])
def test_scores_and_gradients(family):
    episodes = random_episodes(VOCABULARY, turns=3, prompts=(140, 1, 12))  # over two blocks, and so two head tiles
    assert_matches_naive(build(family), episodes, [True], 0.7, recompute=family == "qwen3")


@given(st.lists(st.tuples(st.integers(0, 400), st.integers(1, 300)), min_size=1, max_size=6))
def test_the_blocks_that_flex_skips_or_takes_whole_are_those_of_the_dense_mask(branches):
    sequences = [(0,)]
    for word, (shared, own) in enumerate(branches, start=1):
        sequences.append(sequences[-1][:shared] + (word,) * own)
    tree = PrefixTree([*map(ModelInput, sequences)])
    tree.pad(128)
    mask = attention.FlexTree(tree, CPU, None, None).mask
    dense = torch.eye(len(tree.ids), dtype=torch.bool)
    for path in map(torch.tensor, tree.paths):
        dense[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    squares = dense.unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
    whole, some = squares.all(dim=(1, 3)), squares.any(dim=(1, 3))
    for counts, indices, expected in [
        (mask.full_kv_num_blocks, mask.full_kv_indices, whole),
        (mask.kv_num_blocks, mask.kv_indices, some & ~whole),
    ]:
        listed = [row[:count].tolist() for row, count in zip(indices[0, 0], counts[0, 0], strict=True)]
        assert listed == [row.nonzero()[:, 0].tolist() for row in expected]


@pytest.mark.usefixtures("strictly", "unchecked")
@pytest.mark.parametrize("family", [pytest.param(name, marks=slow) for name in ("gemma2", "gpt2", "qwen3")])
def test_decoding_records_the_models_own_numbers(family):
    assert_records_the_models_numbers(build(family), top_k=12, top_p=0.95)


@pytest.mark.usefixtures("strictly", "unchecked")
def test_decoding_reads_each_prompt_once_a_tile_and_no_empty_page(monkeypatch):
    """On a CPU flex ignores the list of pages, so only this test and the portable back end's would see it wrong."""
    layouts, step = [], cuda.FlexCache.step
    monkeypatch.setattr(cuda.FlexCache, "step", lambda *args: layouts.append(step(*args)) or layouts[-1])
    monkeypatch.setattr(compiler, "_compiled", lambda function, device: function)
    wanted = requests(4, 300, [(5,) * 200, (6,) * 3])
    sample(build("llama", max_position_embeddings=600), wanted, cache_bytes=1e6, steps=1)
    layout = layouts[0]
    own, prompts = layout.parts
    assert own.counts.tolist() == [1] * 8 + [0] * 24  # of the three that each row may fill
    assert prompts.counts.tolist() == [2 + 1, 0]
    assert len({*own.pages[:8, 0].tolist(), *prompts.pages[0, :3].tolist()} - {0}) == 8 + 3


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: it keeps operators and their tensors' addresses, and refuses the host."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not re.search("nonzero|scalar_dense|lift_fresh|masked_select|unique|equal", str(function))
        self.calls.append((function, args, kwargs or {}, results := function(*args, **kwargs or {})))
        return results

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture
def replays(monkeypatch):
    replayed = []

    def capture(self, run):
        with monkeypatch.context() as patch, Tape() as tape:
            patch.setattr(torch.Tensor, "tolist", None)
            outputs = run()
        return lambda: replayed.append(tape) or tape.replay() or outputs

    def with_graphs(self, device, init=Cuda.__init__):
        init(self, device)
        self.off.clear()

    monkeypatch.setattr(compiler, "_compiled", lambda function, device: function)
    monkeypatch.setattr("torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    monkeypatch.setattr(Graphs, "_capture", capture)
    monkeypatch.setattr(Cuda, "__init__", with_graphs)
    return replayed


@pytest.mark.usefixtures("strictly", "unchecked")
def test_the_decoding_step_is_one_graph_without_the_host_that_serves_while_rows_come_and_go(replays):
    model, rng = tiny(), random.Random(0)
    wanted = [limited(request, rng.randint(1, 20)) for request in requests(14)]
    assert tokens_of(sample(model, wanted, cache_bytes=1e6)) == tokens_of(sample(model, wanted, tuned=False))
    assert len(replays) > 16
    assert len(set(replays)) == 1


@pytest.mark.usefixtures("unchecked")
def test_a_capture_that_fails_costs_only_speed(monkeypatch, replays):
    monkeypatch.setattr(Graphs, "_capture", lambda *_: torch.ones(2) @ torch.ones(3))
    with pytest.warns(LitRLWarning, match="'CUDA graphs' is off.*capturing raised RuntimeError"):
        found = sample(tiny(), requests(), cache_bytes=1e6)
    assert tokens_of(found) == tokens_of(sample(tiny(), requests(), tuned=False))


class Compilations(Run):
    def on_train_start(self, trainer, module):
        super().on_train_start(trainer, module)
        self.counts, self.lengths = [], set()
        tree = module.networks.backend.tree
        module.networks.backend.tree = lambda given: self.lengths.add(len(given.ids)) or tree(given)

    def on_train_batch_start(self, trainer, module, *_):
        if not self.counts:  # the sampler warms up at its first request, which may be of any length
            sampler = LocalSampler()
            sampler.update_weights(module._run.sampled_policy(), 0)
            sampler.submit(replace(requests()[0], sampling=module.sampling))
            sampler.release()
            self.counts.append(counters["stats"]["unique_graphs"])

    def on_train_batch_end(self, *args):
        super().on_train_batch_end(*args)
        self.counts.append(counters["stats"]["unique_graphs"])


@pytest.mark.usefixtures("strictly")
@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_rollouts_of_random_lengths_compile_nothing_after_the_warm_up_and_equal_the_plain_paths(monkeypatch):
    monkeypatch.setattr(Cuda, "row_counts", (8, 32))
    caches, make = WeakSet(), cuda.FlexCache.__init__

    def one_at_a_time(self, *args):  # compiling leaves cycles behind, and two caches would not fit a card
        assert not caches
        make(self, *args)
        caches.add(next(iter(self._pool.stores.values()))[0].untyped_storage())

    monkeypatch.setattr(cuda.FlexCache, "__init__", one_at_a_time)

    def run(**settings):
        rng, watcher = random.Random(0), Compilations()
        prompts = ["".join(rng.choices("abcdefgh", k=round(150 ** rng.random()))) for _ in range(9)]
        module = make_module(
            environment=Echo, micro_batch_tokens=256, sampling=Sampling(9, 0.9), entropy_coef=0.01, **settings
        )
        fit(module, make_data(prompts), watcher)
        return module.networks.backend, watcher

    backend, found = run()
    assert backend.off == NO_GPU
    assert found.lengths == {128, 256}
    assert found.counts == found.counts[:1] * 4
    assert_same(found, run(plain=True)[1])


def test_episodes_beyond_a_micro_batch_take_few_lengths_and_little_padding():
    padded = {
        length: Cuda(CPU).tree(PrefixTree([ModelInput((0,) * length)])).ids.numel() for length in range(1000, 8193, 111)
    }
    assert set(padded.values()) == {1024, *(unit * count for unit in (256, 512, 1024) for count in range(5, 9))}
    assert all(length <= longer < 1.25 * length for length, longer in padded.items())


def test_blocks_share_their_code_and_attend_in_one_call(monkeypatch):
    graphs = []

    def noting(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    compiled = torch.compile(lambda *args, **kwargs: blocks._forward(*args, **kwargs), backend=noting, fullgraph=True)
    monkeypatch.setattr(
        compiler, "_compiled", lambda function, _: compiled if function is blocks._forward else function
    )
    with torch.no_grad():
        make_network(tiny(num_hidden_layers=5), True)(random_episodes(VOCABULARY))
    assert [operators.count("flex_attention") for operators in graphs] == [1]


@pytest.mark.parametrize("tied", [True, False])
def test_a_later_micro_batch_makes_nothing_as_large_as_the_head(monkeypatch, tied):
    class Allocations(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not (function.is_view or function._schema.is_mutable):
                self.largest = max(self.largest, result.numel())
            return result

    monkeypatch.setattr(cuda.CompiledHead, "chunk_logits", 128 * 512)
    monkeypatch.setattr(compiler, "_compiled", lambda function, device: function)
    network = make_network(build("gemma2", vocab_size=8000, tie_word_embeddings=tied), True)
    network.backend.off[cuda.TREE] = network.backend.off[cuda.BLOCKS] = "a dispatch mode can't follow flex"
    network(random_episodes(8000)).logprobs.sum().backward()
    with Allocations() as allocations:
        network(random_episodes(8000, seed=1), autocast=torch.bfloat16).logprobs.sum().backward()
    assert allocations.largest < 8000 * 32 / 2


def wrong_gradients(function):
    return lambda *args, **kwargs: 1.5 * (outputs := function(*args, **kwargs)) - 0.5 * outputs.detach()


def wrong_values(function):
    return lambda *args, **kwargs: function(*args, **kwargs).roll(1, dims=1)


def wrong_tokens(function):
    return lambda logits, shape, uniforms, sampling: function(logits, shape, uniforms / 2, sampling)


def raising(function):
    return lambda *args, **kwargs: torch.ones(2) @ torch.ones(3)


@pytest.mark.parametrize(
    ("function", "fault", "off", "reason"),
    [
        (attention._attend, wrong_gradients, [cuda.TREE], "gradients were off"),
        pytest.param(blocks._forward, wrong_values, [cuda.BLOCKS, cuda.STEP], "were off", marks=slow),
        (cuda.cache.plan, raising, [cuda.PAGES], "raised RuntimeError"),
        (cuda.draw, wrong_tokens, [cuda.DRAW], "other tokens"),
        pytest.param(cuda.head.Head.summarise, wrong_values, [cuda.HEAD], "were off", marks=slow),
    ],
    ids=["attention", "blocks", "pages", "draw", "head"],
)
def test_a_fast_path_that_differs_or_raises_is_turned_off_alone(monkeypatch, function, fault, off, reason):
    monkeypatch.setattr(compiler, "_compiled", lambda given, device: fault(given) if given is function else given)
    module, greedy_first = make_module(), {"data": make_data(validate=True), "num_sanity_val_steps": 1}
    with pytest.warns(LitRLWarning, match=f"'{off[0]}' is off.*{reason}"):
        found = fit(module, max_steps=1, **greedy_first)
    assert set(module.networks.backend.off) == {*off, *NO_GPU}
    assert_same(found, fit(make_module(plain=True, compile=False), max_steps=1, **greedy_first))


@pytest.mark.parametrize("checked", [True, pytest.param(False, marks=slow)], ids=["at start-up", "later"])
def test_without_a_working_compiler_a_run_is_the_same(monkeypatch, checked):
    def broken(graph, inputs):
        raise RuntimeError("no Triton here")

    monkeypatch.setattr(
        compiler, "_compiled", lambda *_: torch.compile(lambda *args, **kwargs: torch.ones(1) + 1, backend=broken)
    )
    if not checked:
        monkeypatch.setattr("lit_rl.modules.learner.warm_up", lambda *_: None)
        monkeypatch.setattr("lit_rl.samplers.local.check_decoding", lambda *_: None)
    module = make_module(environment=Echo)
    with pytest.warns(LitRLWarning, match="compiling raised BackendCompilerFailed"):
        found = fit(module, max_steps=1)
    assert set(module.networks.backend.off) == {*Cuda.scoring_paths, *Cuda.decoding_paths}
    assert_same(found, fit(make_module(environment=Echo, plain=True), max_steps=1))


@slow
@pytest.mark.usefixtures("strictly")
@pytest.mark.parametrize("lora", [None, LoRA(rank=2)])
def test_mixed_precision(lora):
    settings = partial(make_module, lora=lora, activation_checkpointing=True, epochs=2, lr=1e-2)
    found, expected = (fit(settings(plain=plain), max_steps=1, precision="bf16-mixed") for plain in (False, True))
    assert found.metrics[0]["train/logprob_gap"] < 0.03
    assert found.metrics[0]["train/grad_norm"] == pytest.approx(expected.metrics[0]["train/grad_norm"], rel=0.3)


@slow
def test_a_tiny_model_learns():
    def share_of_a(completions):
        return [text.count("a") / 4 for text in completions]

    module = make_module(rewards=share_of_a, sampling=Sampling(4), kl_coef=0, lr=1e-2, group_size=8)
    rewards = fit(module, max_steps=14).logged("reward")
    assert module.networks.backend.off == NO_GPU
    assert rewards[0] < 0.2
    assert rewards[-1] > 0.8


@slow
@pytest.mark.timeout(1200)
def test_smollm2_takes_the_steps_that_it_takes_on_the_portable_back_end(on_backend):
    def run(backend):
        on_backend(backend)
        settings = {"sampling": Sampling(8, top_k=5), "cache_gb": 0.07, "optimizer": torch.optim.SGD}
        module = make_module(policy="HuggingFaceTB/SmolLM2-135M-Instruct", tokenizer=None, **settings)
        record = fit(module, make_data(["The capital of France is", "Two and two make"], batch_size=2))
        assert (module.networks.backend.name, module.networks.policy.tuned) == (backend, True)
        assert set(module.networks.backend.off) <= set(NO_GPU)
        return record

    assert_same(run("cuda"), run("portable"), tolerance=2e-3)
