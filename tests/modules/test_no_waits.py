"""A rollout's trees are packed once, nothing waits for the device between micro-batches, and nothing compiles."""

import traceback
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from lightning import Callback
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from lit_rl import GRPO, PPO
from lit_rl.backends.cuda import compiler
from lit_rl.backends.portable import gradients
from lit_rl.backends.tree import PrefixTree
from lit_rl.losses import RouterBalance
from lit_rl.modules.learner import Learner
from lit_rl.modules.split import Splitter
from tests.support import families
from tests.support.runs import TOKENIZER, Echo, assert_same, fit, make_module, tiny
from tests.support.trained import slow

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "unique_consecutive"}


@contextmanager
def around_micro_batches(monkeypatch, start, stop):
    """Calls them as each loop over micro-batches begins and ends. Yields how many each loop had."""
    counts = []

    class Parts(list):
        def __iter__(self):
            counts.append(len(self))
            start()
            try:
                yield from super().__iter__()
            finally:
                stop()

        def __reversed__(self):
            return iter(Parts(self[::-1]))

    monkeypatch.setattr(Splitter, "__call__", lambda *args, usual=Splitter.__call__: Parts(usual(*args)))
    yield counts


class Waits(TorchDispatchMode):
    """Notes where a GPU would be waited for: reads, shapes that depend on values, and tensors made from lists."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "_opname", None)
        indexing = name in ("index", "index_put", "index_put_")
        masks = indexing and any(index is not None and index.dtype == torch.bool for index in args[1])
        if masks or name in READS or (name == "lift_fresh" and args[0].ndim):
            self.note(name)
        return function(*args, **kwargs or {})

    def note(self, what):
        stack = traceback.extract_stack()
        if not any(frame.name == "to_device" for frame in stack):
            frame = next(
                frame for frame in stack[::-1] if "/torch/" not in frame.filename and frame.filename != __file__
            )
            self.found.add(f"{what} at {frame.filename}:{frame.lineno}")


CASES = {
    "GRPO": lambda: make_module(GRPO, environment=Echo, top_entropy_fraction=0.5, micro_batch_tokens=24),
    "PPO": lambda: make_module(PPO, critic=tiny("gpt2"), entropy_coef=0.1, epochs=2, micro_batch_tokens=24),
    "hybrid": lambda: make_module(policy=families.make_model("Qwen3.5", TOKENIZER), micro_batch_tokens=24),
    "experts": lambda: make_module(
        policy=families.make_model("gpt-oss", TOKENIZER),
        lora={"rank": 2},
        losses=[RouterBalance()],
        activation_checkpointing=True,
        micro_batch_tokens=24,
    ),
}


@pytest.mark.parametrize(
    ("case", "backend"),
    [("GRPO", "portable"), slow("PPO", "cuda"), slow("hybrid", "cuda"), slow("experts", "portable")],
)
def test_nothing_waits_for_the_device_between_micro_batches(monkeypatch, on_backend, case, backend):
    on_backend(backend)
    monkeypatch.setattr(compiler, "_compiled", lambda function, device: function)
    monkeypatch.setattr("torch.nn.attention.flex_attention._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    waits, patch = Waits(), pytest.MonkeyPatch()

    def start():
        patch.setattr(torch.Tensor, "tolist", lambda *_: waits.note("tolist"))  # which is no operator
        waits.__enter__()

    def stop():
        waits.__exit__(None, None, None)
        patch.undo()

    with around_micro_batches(monkeypatch, start, stop) as counts:
        fit(CASES[case](), max_steps=1)
    assert len(counts) >= 2
    assert min(counts) > 1
    # transformers looks once at a padded batch's positions, when it is built and before its first block.
    assert not [wait for wait in waits.found if not (case == "hybrid" and "masking_utils" in wait)]


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["GRPO", "PPO"])
def test_on_a_gpu_nothing_waits_between_micro_batches(monkeypatch, case):
    mode = torch.cuda.set_sync_debug_mode
    with around_micro_batches(monkeypatch, lambda: mode("error"), lambda: mode("default")) as counts:
        fit(CASES[case](), max_steps=2, accelerator="cuda")
    assert min(counts) > 1


def test_the_reference_the_critic_the_old_policy_and_all_epochs_share_each_tree(monkeypatch):
    def run():
        module, trees = make_module(PPO, critic=tiny("gpt2"), epochs=2, micro_batch_tokens=24), []
        module.on_train_start = lambda: trees.clear()
        monkeypatch.setattr("lit_rl.models.packing.PrefixTree", lambda given: trees.append(given) or PrefixTree(given))
        return fit(module, max_steps=2), len(trees)

    with around_micro_batches(monkeypatch, tuple, tuple) as counts:
        record, trees = run()
    assert trees == sum(counts) / 4  # for the reference, the old policy and two epochs
    monkeypatch.setattr(
        Splitter, "__call__", lambda self, *args, usual=Splitter.__call__: self.forget() or usual(self, *args)
    )
    expected, all_trees = run()
    assert all_trees == 4 * trees
    assert_same(record, expected, tolerance=1e-6)


def test_ddps_stream_waits_once_for_a_gradient_that_was_added_in_place(monkeypatch):
    weight, events = torch.nn.Parameter(torch.ones(3)), []
    stream = SimpleNamespace(wait_stream=lambda writer: events.append("waited"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_hook(lambda *_: events.append("read"))  # as DDP does

    class InPlace(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.sum())
        backward = staticmethod(lambda ctx, grad: gradients._hold_back_readers(weight))

    for _ in range(2):
        InPlace.apply(weight).backward()
    assert events == ["waited", "read"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "settings"), [(GRPO, {}), (PPO, {"entropy_coef": 0.1, "lora": {"rank": 2}})])
def test_a_fit_in_bf16_compiles_nothing_to_score_or_update_after_the_warm_up(
    monkeypatch, on_backend, algorithm, settings
):
    on_backend("cuda")
    graphs = []

    class Counter(Callback):
        def on_train_start(self, trainer, module):
            backend = module.networks.backend
            backend.off |= dict.fromkeys(backend.decoding_paths, "sampling has a warm-up of its own")

        def on_train_batch_end(self, *_):
            graphs.append(counters["stats"]["unique_graphs"])

    def warm_up(*args, usual=Learner.warm_up):
        usual(*args)
        graphs.append(counters["stats"]["unique_graphs"])

    monkeypatch.setattr(Learner, "warm_up", warm_up)
    torch._dynamo.reset()
    module = make_module(algorithm, **settings)
    fit(module, None, Counter(), max_steps=2, precision="bf16-mixed")
    assert not set(module.networks.backend.scoring_paths) & set(module.networks.backend.off)
    assert graphs == graphs[:1] * 3
