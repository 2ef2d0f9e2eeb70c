"""The contracts of integration/strategy.py with Lightning. A failure says what has changed."""

import pytest
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lit_rl.integration import strategy
from tests.integration.plain import run


@pytest.mark.parametrize("on", [True, False])
def test_strategies_options(on):
    assert strategy.has_static_graph(DDPStrategy(static_graph=on)) == on, "`_ddp_kwargs` has moved"
    sharding = ModelParallelStrategy(save_distributed_checkpoint=on)
    assert strategy.saves_shards(sharding) == on, "`_save_distributed_checkpoint` has moved"


def test_loaders_and_checkpoints_pass_through_the_methods_that_are_replaced():
    def prepare(trainer):
        def noting(name, method):
            return lambda *args, **kwargs: called.add(name) or method(*args, **kwargs)

        methods = {name: noting(name, getattr(trainer.strategy, name)) for name in names}
        strategy.replace_methods(trainer.strategy, **methods)

    names = {"process_dataloader", "lightning_module_state_dict", "optimizer_state", "save_checkpoint"}
    names |= {"load_checkpoint", "load_model_state_dict", "load_optimizer_state_dict"}
    called = set()
    run(prepare=prepare)[0].save_checkpoint("saved.ckpt")
    run(prepare=prepare, ckpt_path="saved.ckpt", max_steps=4)
    assert called == names, "the Trainer no longer calls these on its strategy"


def test_a_rank_can_save_without_waiting_for_the_others(monkeypatch):
    trainer, _ = run()
    waits = []
    monkeypatch.setattr(type(trainer.strategy), "barrier", lambda *_: waits.append(1))
    with strategy.without_other_ranks(trainer.strategy):
        trainer.save_checkpoint("alone.ckpt")
    assert not waits
    trainer.save_checkpoint("together.ckpt")
    assert waits, "saving no longer waits through the strategy's `barrier`"
