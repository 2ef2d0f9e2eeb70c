"""Sends the CUDA back end through the real Inductor, Triton and ptxas, for a card that isn't there.

Dynamo and autograd trace on the CPU. Each graph then moves to fake CUDA tensors, Inductor writes its kernels, and its
wrapper runs on the CPU's tensors. Under TRITON_INTERPRET=1 the kernels run in NumPy. Otherwise attention's are compiled
for the card, and none runs. All this patches private names of torch and Triton, and needs a CUDA build but no driver.
"""

import math
import re
import subprocess
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import async_compile, codecache, compile_fx, config
from torch._inductor.runtime import hints, triton_helpers
from torch._subclasses import FakeTensor, fake_tensor
from torch.nn.attention import flex_attention as flex
from triton.runtime import interpreter

from lit_rl.backends import cuda
from lit_rl.backends.cuda import compiler
from lit_rl.backends.cuda.card import Card

CARDS = {
    "H100": Card((9, 0), 132, 232_448),
    "A100": Card((8, 0), 108, 166_912),
    "4090": Card((8, 9), 128, 101_376),
    "T4": Card((7, 5), 40, 65_536),
}
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
INTERPRETING = triton.knobs.runtime.interpret
MOST_STACK_BYTES = 2048


@dataclass
class Usage:
    """What ptxas made of a kernel. Its stack holds the registers that it spills."""

    shared_bytes: int
    registers: int
    stack_bytes: int
    tensor_cores: bool


@dataclass
class Driver:
    """Stands in for a card's driver, and keeps the kernels that Inductor hands over.

    Attributes:
        kernels: All that were generated.
        launches: Each launch's kernel, and the shapes of its tensors.
    """

    card: Card
    kernels: list = field(default_factory=list)
    launches: list = field(default_factory=list)

    @property
    def target(self):
        return triton.backends.compiler.GPUTarget("cuda", 10 * self.card.capability[0] + self.card.capability[1], 32)

    def install(self, monkeypatch):
        torch._dynamo.reset()
        compiler._compiled.cache_clear()
        monkeypatch.setattr(Card, "of", lambda device: self.card)
        self._answer_for_the_card(monkeypatch)
        monkeypatch.setattr(async_compile.AsyncCompile, "triton", lambda _, name, code, **__: Kernel(self, name, code))
        # Kernels that don't run must leave no garbage, which torch's own operators might take for indices.
        monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", _empty if INTERPRETING else _zeros)
        # On a CPU flex refuses backward, and leaves out the log-sum-exp that backward reads.
        options, there = flex._apply_kernel_options, [SimpleNamespace(device=GPU)] * 3
        monkeypatch.setattr(flex, "_validate_device", lambda *_: None)
        monkeypatch.setattr(flex, "_apply_kernel_options", lambda *args: options(*there, *args[3:]))
        usual = torch.compile
        monkeypatch.setattr(
            torch, "compile", lambda function, **given: usual(function, **given | {"backend": _inductor})
        )
        if INTERPRETING:
            _hasten_the_interpreter(monkeypatch)
            monkeypatch.setattr(interpreter, "_convert_float", _convert_float)
            monkeypatch.setattr(interpreter, "_patch_lang_tensor", _patch_tensors)
        return self

    def _answer_for_the_card(self, monkeypatch):
        (major, minor), processors = self.card.capability, self.card.processors
        card = SimpleNamespace(name="", major=major, minor=minor, multi_processor_count=processors, warp_size=32)
        vars(card).update(regs_per_multiprocessor=2**16, max_threads_per_multi_processor=2048)
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            monkeypatch.setattr(owner, "get_device_properties", lambda *_: card)
            monkeypatch.setattr(owner, "current_device", lambda: 0)
        monkeypatch.setattr(CudaInterface, "is_available", lambda: True)
        monkeypatch.setattr(CudaInterface, "is_bf16_supported", lambda **_: major >= 8)
        monkeypatch.setattr(torch.cuda, "_DeviceGuard", nullcontext)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0)
        for owner, name in [
            (torch.cuda, "set_device"),
            (fake_tensor, "init_gpu_context"),
            (triton_helpers, "set_driver_to_gpu"),
        ]:
            monkeypatch.setattr(owner, name, lambda *_: None)
        triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: self.target))
        hints.DeviceProperties.create.cache_clear()


class Kernel:
    """Stands in for a Triton kernel in Inductor's wrapper. One that overflows the card raises, as it does there."""

    def __init__(self, driver, name, source):
        self.driver, self.name, self.source = driver, name, source
        self.attends = "_tem_" in name
        self.settings = dict(re.findall(r"(BLOCK_[MN]\d?|SPLIT_KV|QK_HEAD_DIM) : tl.constexpr = (\d+)", source))
        self.tuner = self.load(source)
        self.usage = self._build() if self.attends and not INTERPRETING else None
        driver.kernels.append(self)
        if self.usage and self.usage.shared_bytes > driver.card.shared_bytes:
            raise triton.OutOfResources(self.usage.shared_bytes, driver.card.shared_bytes, "shared memory")

    def load(self, source):
        module = codecache.PyCodeCache.load(source)
        tuner = getattr(module, self.name)
        if INTERPRETING:
            module.libdevice = _Libdevice()
            _take_large_blocks(tuner)
        return tuner

    def run(self, *arguments, stream):
        self.driver.launches.append((self, [each.shape for each in arguments if isinstance(each, torch.Tensor)]))
        if INTERPRETING:
            self.tuner.run(*arguments, stream=stream)

    def _build(self):
        (setting,) = self.tuner.configs
        meta = self.tuner._create_compile_meta(setting)
        source = triton.compiler.ASTSource(self.tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
        binary = triton.compile(source, self.driver.target, self.tuner._create_compile_options(setting, meta))
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(binary.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        return Usage(binary.metadata.shared, registers, stack, "mma" in binary.asm["ptx"])


def _inductor(graph, inputs):
    uncached = {"compile_threads": 1, "fx_graph_cache": False, "autotune_local_cache": False}
    with config.patch(uncached), torch._functorch.config.patch(enable_autograd_cache=False):
        return compile_fx.compile_fx(graph, inputs, inner_compile=_lower)


def _lower(graph, inputs, **options):
    """Move a graph to the GPU only now, after autograd, whose engine would ask the driver for streams."""

    def moved(value):
        return GPU if isinstance(value, torch.device) else value

    values = list(inputs)
    for part in graph.modules():
        for node in part.graph.nodes:
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
            values += torch.utils._pytree.tree_leaves(node.meta.get("val"))
        part.recompile()
    fakes = [value for value in values if isinstance(value, FakeTensor)]
    try:
        for fake in fakes:
            fake.fake_device = GPU
        return compile_fx.compile_fx_inner(graph, inputs, **options)
    finally:
        for fake in fakes:
            fake.fake_device = CPU


def _empty(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype)


def _zeros(shape, strides, dtype):
    tensor = _empty(shape, strides, dtype)
    tensor.untyped_storage().fill_(0)
    return tensor


def _take_large_blocks(tuner):
    """The interpreter runs one program after another, and a kernel is right for any block up to Inductor's limit."""
    blocks = tuner.configs[0].kwargs
    if "XBLOCK" in blocks and set(blocks) <= {"XBLOCK", "YBLOCK", "R0_BLOCK"}:
        others = math.prod(size for axis, size in tuner.size_hints.items() if axis != "x")
        blocks["XBLOCK"] = max(
            blocks["XBLOCK"], min(tuner.size_hints["x"], hints.TRITON_MAX_BLOCK["X"], 2**18 // others)
        )


def _hasten_the_interpreter(monkeypatch):
    """It would patch `tl` at every call, do each sum twice, and run Inductor's reductions a number at a time."""

    def call(self, *args, **kwargs):
        patch_once(self.fn)
        return self.rewrite()(*args, **kwargs)

    patch_once = cache(interpreter._patch_lang)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call)
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(triton_helpers, "any", lambda x, axis: tl.max(x.to(tl.int32), axis) != 0)
    monkeypatch.setattr(triton_helpers, "max2", tl.max)


def _patch_tensors(tensor, scope, usual=interpreter._patch_lang_tensor):
    """Torch 2.11's Triton takes `int` of an array, which NumPy 2.4 refuses."""
    usual(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def _convert_float(numbers, given, wanted, rounding):
    """The interpreter cuts bits off where a card rounds to the nearest."""
    types = {tl.float32: torch.float32, tl.float8e4nv: torch.float8_e4m3fn}
    converted = torch.from_numpy(numbers.copy()).view(types[given]).to(types[wanted])
    return converted.view(torch.uint8).numpy()


class _Libdevice:
    """Triton's interpreter has none, so NumPy stands in."""

    def __getattr__(self, name):
        function = (lambda x: 1 / np.sqrt(x)) if name == "rsqrt" else getattr(np, {"pow": "power"}.get(name, name))

        def call(*values):
            result = function(*(value.handle.data for value in values))
            like = max(values, key=lambda value: len(value.shape))
            scalar = tl.int1 if result.dtype == bool else like.dtype
            kind = like.type.with_element_ty(scalar) if like.shape else scalar
            return tl.tensor(interpreter.TensorHandle(result, scalar), kind)

        return call


def assert_fits(driver, backend):
    attention = [kernel for kernel in driver.kernels if kernel.attends]
    for kernel in attention:
        print(kernel.settings, kernel.usage)
    assert set(backend.off) == {cuda.GRAPHS} | (set() if driver.card.has_tensor_cores else {cuda.TREE})
    assert max(kernel.usage.stack_bytes for kernel in attention) <= MOST_STACK_BYTES
    return attention
