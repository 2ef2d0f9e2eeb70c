"""Which of the CUDA back end's fast paths a card or a model keeps. Like test_cuda.py, this runs on a CPU."""

import sys
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5

from lit_rl import LitRLWarning
from lit_rl.backends import cuda
from lit_rl.backends.cuda import Cuda, blocks, compiler, graphs
from lit_rl.backends.cuda.card import Card
from lit_rl.backends.portable import delta
from tests.support import families
from tests.support.naive import CPU, random_episodes
from tests.support.networks import VOCABULARY, assert_matches_naive, build
from tests.support.runs import TOKENIZER, assert_same, fit, make_module, tiny
from tests.support.sampling import hybrid, requests, sample, tokens_of

slow = pytest.mark.slow
T4, A100 = Card((7, 5), 40, 65_536), Card((8, 0), 108, 166_912)


@pytest.fixture(autouse=True)
def _on_cuda(on_backend):
    on_backend("cuda")


@pytest.fixture
def uncompiled(monkeypatch):
    monkeypatch.setattr(compiler, "_compiled", lambda function, device: function)


def graphs_made():
    return counters["stats"]["unique_graphs"]


@slow
@pytest.mark.filterwarnings("error::lit_rl.LitRLWarning")
@pytest.mark.parametrize("family", ["llama", "Qwen3.5"])
def test_without_flex_blocks_are_compiled_around_attention_once_for_all_lengths_and_layers(monkeypatch, family):
    monkeypatch.setattr(Card, "of", lambda device: T4)
    torch._dynamo.reset()
    counts = [graphs_made()]
    for repeats, prompts in [(1, (20, 1, 12)), (2, (33, 2, 7))]:
        layers = {"num_hidden_layers": 2 * repeats}
        if family == "llama":
            model = build(family, **layers)
        else:
            model = families.make_model(
                family, TOKENIZER, layer_types=families.QWEN3_5["layer_types"] * repeats, **layers
            )
        assert_matches_naive(model, random_episodes(VOCABULARY, prompts=prompts), [True], recompute=True)
        counts.append(graphs_made())
    assert counts[0] + 3 < counts[1] == counts[2]
    assert set(Cuda(CPU).off) == {cuda.TREE, cuda.GRAPHS}


@slow
def test_attention_that_does_not_compile_takes_no_other_path_with_it(monkeypatch):
    def refusing_flex(graph, inputs):
        assert "flex_attention" not in graph.code, "out of shared memory"
        return graph

    usual = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, **given: usual(function, **given | {"backend": refusing_flex})
    )
    monkeypatch.setattr(compiler, "_compiled", compiler.cache(compiler._compiled.__wrapped__))
    with pytest.warns(LitRLWarning, match="out of shared memory"):
        found = fit(module := make_module(), max_steps=1)
    assert set(module.networks.backend.off) == {cuda.TREE, cuda.PAGES, cuda.GRAPHS}
    assert_same(found, fit(make_module(plain=True, compile=False), max_steps=1))


@slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.filterwarnings("error::lit_rl.LitRLWarning")
@pytest.mark.parametrize("family", ["Qwen3.5", "LFM2"])
def test_a_hybrids_blocks_of_one_kind_share_their_decoding_code(monkeypatch, family):
    made = []
    whole = torch.compile(
        blocks._forward, backend=lambda graph, _: made.append(graph) or graph, fullgraph=True, dynamic=False
    )
    usual = compiler._compiled
    monkeypatch.setattr(
        compiler,
        "_compiled",
        lambda function, device: whole if function is blocks._forward else usual(function, device),
    )
    kinds = families.FAMILIES[family].text["layer_types"]
    model = families.make_model(family, TOKENIZER, layer_types=kinds * 5, num_hidden_layers=10)
    assert tokens_of(sample(model, requests(2, 6))) == tokens_of(sample(model, requests(2, 6), tuned=False))
    assert 2 <= len(made) <= 4  # a process's first compilation changes a global of transformers', and is made again


@pytest.fixture
def with_fla(monkeypatch):
    """Has transformers' own decorator find a kernel, in a package that runs on any device."""

    def install(change):
        own = delta._in_torch(modeling_qwen3_5.torch_chunk_gated_delta_rule)

        @wraps(own)
        def kernel(*args, **kwargs):
            calls.append(torch.is_grad_enabled())
            outputs, state = own(*args, **kwargs)
            return change(outputs), state

        monkeypatch.setitem(sys.modules, "library", SimpleNamespace(rule=kernel))
        decorated = use_kernel_func_from_hub_with_fallback("rule", "library")(own)
        monkeypatch.setattr(modeling_qwen3_5, delta.CHUNKED, decorated)
        monkeypatch.setattr(delta, "_functions", delta.cache(delta._functions.__wrapped__))
        monkeypatch.setattr(cuda, "find_spec", lambda name: True)
        monkeypatch.setattr(cuda, "import_module", lambda name: None)
        return calls

    calls = []
    return install


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        pytest.param(lambda outputs: outputs, None, marks=slow, id="sound"),
        pytest.param(lambda outputs: outputs.roll(1, dims=1), "were off", marks=slow, id="values"),
        pytest.param(lambda outputs: 2 * outputs - outputs.detach(), "gradients were off", id="gradients"),
        pytest.param(lambda outputs: 1 / 0, "raised ZeroDivisionError", marks=slow, id="raising"),
    ],
)
def test_flash_linear_attention_is_used_only_if_it_passes_its_check(with_fla, change, reason):
    expected = fit(make_module(policy=hybrid("Qwen3.5"), compile=False), max_steps=1)
    calls, module = with_fla(change), make_module(policy=hybrid("Qwen3.5"))
    module.on_train_start = calls.clear
    with pytest.warns(LitRLWarning, match=f"'{cuda.FLA}' is off.*{reason}") if reason else nullcontext():
        assert_same(fit(module, max_steps=1), expected)
    assert set(module.networks.backend.off) == {cuda.GRAPHS, *[cuda.FLA] * bool(reason)}
    assert set(calls) == (set() if reason else {True, False})


def test_a_gpu_says_that_a_hybrid_lacks_the_extra(recwarn):
    backend = Cuda(CPU)
    backend._on_gpu = True
    backend.stand_ins(tiny(), (), None)
    assert not recwarn
    with pytest.warns(LitRLWarning, match=r"pip install \"\.\[hybrid\]\""):
        backend.stand_ins(hybrid("Qwen3.5"), (), None)


def test_a_library_that_is_installed_but_does_not_import_is_off(monkeypatch):
    monkeypatch.setattr(cuda, "find_spec", lambda name: True)
    monkeypatch.setitem(sys.modules, "fla", None)
    with pytest.warns(LitRLWarning, match=f"'{cuda.FLA}' is off.*importing it raised"):
        Cuda(CPU).stand_ins(hybrid("Qwen3.5"), (), None)


def test_a_draw_of_any_size_takes_a_compiled_one(monkeypatch):
    def noting(logits, *others):
        sizes.append(len(logits))
        return cuda.draw(logits, *others)

    monkeypatch.setattr(compiler, "_compiled", lambda *_: noting)
    sizes, arguments = [], (torch.randn(22, 50), cuda.LogitShape(), torch.rand(22), cuda.Drawing(50, top_p=0.8))
    torch.testing.assert_close(Cuda(CPU).draw(*arguments), cuda.draw(*arguments))
    assert sizes == [32]


def test_a_deterministic_trainer_does_without_kernels_that_are_chosen_by_timing(monkeypatch, with_fla):
    with_fla(None)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert "deterministic" in Cuda(CPU).off[cuda.FLA]


class Traffic(TorchDispatchMode):
    moved = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        tensors = (leaf for leaf in tree_leaves((args, results)) if isinstance(leaf, torch.Tensor))
        self.moved += 0 if function.is_view else sum(tensor.nbytes for tensor in tensors)
        return results


def test_the_delta_rule_in_plain_torch_moves_memory_in_proportion_to_the_length(monkeypatch, on_backend):
    on_backend("portable")
    monkeypatch.setattr(delta, "SEGMENT_TOKENS", 128)
    model, moved = hybrid("Qwen3.5"), []
    assert_matches_naive(model, random_episodes(VOCABULARY, prompts=(300, 1, 12)), [True], recompute=True)
    block = model.get_decoder().layers[0]
    for tokens in (512, 2048):
        with delta.delta_rule(block), Traffic() as traffic:
            block.linear_attn(torch.ones(1, tokens, 32)).sum().backward()
        moved.append(traffic.moved)
    assert moved[1] == pytest.approx(4 * moved[0], rel=0.03)


@pytest.mark.parametrize(
    ("card", "dtype", "family", "captures"),
    [
        (Card(), torch.bfloat16, "gpt-oss", True),
        (Card(), torch.float32, "gpt-oss", False),
        (A100, torch.bfloat16, "Qwen3-MoE", False),
        (A100, torch.bfloat16, "Qwen3", True),
    ],
)
def test_experts_are_captured_only_where_their_products_do_not_wait_for_the_host(
    monkeypatch, card, dtype, family, captures
):
    monkeypatch.setattr(Card, "of", lambda device: card)
    backend = Cuda(CPU)
    backend.off.clear()
    with nullcontext() if captures else pytest.warns(LitRLWarning, match="'CUDA graphs' is off.*wait for the host"):
        backend.decoding_stand_ins(families.make_model(family).to(dtype), (), True)
    assert (cuda.GRAPHS not in backend.off) == captures


@pytest.mark.parametrize(
    ("version", "ended", "released"), [("2.11.0", False, True), ("2.11.0", True, False), ("2.14.1", False, False)]
)
def test_a_failed_captures_pool_is_released_once(monkeypatch, version, ended, released):
    calls = []
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        monkeypatch.setattr(torch._C, name, lambda *args, name=name: calls.append((name, *args)), raising=False)
    graphs._release(SimpleNamespace(pool=lambda: ended or torch.ones(2) @ torch.ones(3)), "pool")
    assert calls == [("_cuda_endAllocateToPool", 0, "pool"), ("_cuda_releasePool", 0, "pool")] * released


@pytest.mark.usefixtures("uncompiled")
def test_the_heads_product_is_not_rounded_to_16_bits():
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(64, 300, bias=False).bfloat16(), (20 * torch.randn(40, 64)).bfloat16()
    exact = hidden.double() @ head.weight.double().T
    torch.testing.assert_close(cuda.precise_logits(head, hidden).double(), exact, atol=1e-4, rtol=0)
    shape = cuda.LogitShape(softcap=1e4)  # which spares the head its centring, and so a second rounding
    scored, _ = Cuda(CPU).score(head, shape, hidden, torch.arange(40), 1.0, False)
    torch.testing.assert_close(scored.double(), shape.apply(exact).log_softmax(1).diagonal(), atol=1e-3, rtol=0)
