"""The contracts of integration/launching.py with Lightning. A failure says what has changed."""

from types import SimpleNamespace

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from lit_rl.integration import launching
from tests.integration.plain import Plain, run
from tests.support.runs import make_trainer


def test_the_cluster_and_the_launchers_processes():
    trainer = make_trainer(plugins=[cluster := LightningEnvironment()], strategy="ddp", devices=2)
    assert launching.cluster_of(trainer) is cluster, "`_accelerator_connector` no longer has the cluster"
    assert launching.launched_processes(trainer) is trainer.strategy.launcher.procs, "the launcher's `procs` has moved"


def test_the_signal_connector_can_be_replaced():
    class Connector:
        received_sigterm = False
        register_signal_handlers = teardown = staticmethod(lambda: calls.append(1))

    calls = []
    run(prepare=lambda trainer: launching.set_signal_connector(trainer, Connector()))
    assert len(calls) == 2, "the Trainer no longer sets `_signal_connector` up and tears it down"


def test_a_spawning_launcher_calls_back_once_the_weights_are_in_the_parent(monkeypatch):
    trainer = make_trainer(strategy="ddp_spawn", devices=2)
    launcher, seen = trainer.strategy.launcher, []
    trainer.strategy.connect(Plain())
    torch.save({"weight": torch.tensor([3.0])}, "weights.pt")
    monkeypatch.setattr(type(launcher), "update_main_process_results", type(launcher).update_main_process_results)
    launching.after_spawned_runs(lambda trainer: seen.append(trainer.lightning_module.weight.item()))
    extra = launcher.get_extra_results(trainer)
    output = SimpleNamespace(weights_path="weights.pt", trainer_state=trainer.state, extra=extra)
    launcher._recover_results_in_main_process(output, trainer)
    assert seen == [3.0], "the launcher no longer ends with `update_main_process_results`"
