"""A pretend accelerator with real values. Like CUDA, it refuses to mix its tensors with the host's.

It changes the whole process, so `main` needs one of its own. It has no autocast.
"""

import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # whose indices may lie on the host


class OnDevice(torch.Tensor):
    """Claims to be on the device, and keeps its values in a tensor on the host."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device="simulated:0")
        tensor.host = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def tolist(self):
        return self.host.tolist()

    def __reduce_ex__(self, protocol):
        return self.host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone()


def dispatch(function, args, kwargs):
    name, target = function.overloadpacket.__name__, kwargs.get("device") and kwargs["device"].type
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours = {id(tensor.host): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    if not ours and target != "simulated":
        return function(*args, **kwargs)
    operands = [args[0], *args[2:3]] if name in INDEXING else tensors
    if ours and name != "copy_" and any(tensor.ndim and not isinstance(tensor, OnDevice) for tensor in operands):
        raise RuntimeError(f"{function} mixes the device's tensors with the host's")
    if name == "_fused_sdp_choice":
        return 0  # the plain one
    inner_args, inner_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.host, (args, kwargs))
    results = function(*inner_args, **inner_kwargs | ({"device": "cpu"} if target == "simulated" else {}))
    if target in ("cpu", "meta"):
        return results
    given = {id(tensor): tensor for tensor in tensors} | ours if function._schema.is_mutable else {}
    # A view of a tensor from outside inference mode must be made outside it too.
    with torch.inference_mode(torch.is_inference_mode_enabled() and (not function.is_view or args[0].is_inference())):
        return tree_map_only(torch.Tensor, lambda x: given[id(x)] if id(x) in given else OnDevice(x), results)


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def install():
    """Give the Trainer's settings for the device."""

    class Driver(backend_registration._DummyBackendModule):
        get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
        get_rng_state = staticmethod(lambda *_: torch.zeros(1))
        set_rng_state = staticmethod(lambda *_: None)
        device = staticmethod(lambda *_: nullcontext())

    backend_registration._setup_privateuseone_for_python_backend("simulated", Driver())
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.accelerator.synchronize = lambda *_: None
    return lambda: {"accelerator": Accelerator(), "strategy": SingleDeviceStrategy("simulated:0")}


def runs(folder, trainer=dict):
    """Whole runs of policies that load by name, with validation, a save and a resume."""
    from lit_rl import GRPO, PPO, Sampling
    from lit_rl.callbacks import RefreshReference
    from tests.support.runs import Echo, fit, make_data, make_module

    cases = {
        "GRPO": (GRPO, "llama", {"environment": Echo, "entropy_coef": 0.01}),
        "PPO": (PPO, "gemma2", {"critic": f"{folder}/llama", "sampling": Sampling(5, top_k=9, top_p=0.9)}),
        "plain": (GRPO, "llama", {"plain": True}),
    }
    for name, (algorithm, family, settings) in cases.items():
        for steps, checkpoint in [(1, None), (2, "run.ckpt")]:
            module = make_module(algorithm, f"{folder}/{family}", optimizer=torch.optim.SGD, lr=0.1, **settings)
            data = make_data(validate=True)
            record = fit(
                module,
                data,
                RefreshReference(1),
                max_steps=steps,
                val_check_interval=1,
                ckpt_path=checkpoint,
                **trainer(),
            )
            module.trainer.save_checkpoint("run.ckpt")
            yield (name, steps, module.networks.backend.name, module.networks.policy.tuned), record


def main(folder):
    trainer = install()
    with Factories():
        records = dict(runs(folder, trainer))
    assert "lit_rl.backends.cpu" not in sys.modules, "an accelerator's run reached for the CPU's kernels"
    torch.save(records, Path(folder, "records.pt"))
