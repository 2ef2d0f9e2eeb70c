"""The first update takes over the graph of the old policy's pass."""

import pytest

from lit_rl import PPO
from lit_rl.modules import base
from lit_rl.modules.credit import score
from tests.support.runs import assert_same, fit, make_module, tiny

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

CASES = {  # settings, and the passes that two steps save
    "one micro-batch": (lambda: {}, 2),
    "several, and a critic": (lambda: {"micro_batch_tokens": 20, "critic": tiny("gpt2")}, 2),
    "epochs and entropy": (lambda: {"epochs": 2, "entropy_coef": 0.1}, 2),
    "recomputed": (lambda: {"activation_checkpointing": True}, 2),
    "other episodes": (lambda: {"mask_truncated": True}, 0),
    "minibatches": (lambda: {"minibatches": 2}, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_it_saves_a_pass_and_changes_nothing(monkeypatch, case):
    settings, saved = CASES[case]

    def run():
        module, passes = make_module(PPO, **settings()), []
        module.configure_model()
        module.networks.register_forward_hook(lambda *_: passes.append(1))
        return fit(module, max_steps=2), len(passes)

    record, passes = run()
    monkeypatch.setattr(base, "score", lambda *arguments: (score(*arguments)[0], {}))
    expected, all_passes = run()
    assert passes == all_passes - saved
    assert any(record.gradients)
    assert_same(record, expected, tolerance=1e-6)
