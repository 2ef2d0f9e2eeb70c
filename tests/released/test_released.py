"""The first release's checkpoints still work, and its runs log the same. tests/scaling has these on two processes."""

import pytest

from lit_rl import GRPO
from tests.released import families
from tests.released.runs import assert_logs, exported_logits, grpo, lora, play, ppo, read, resume, sharded
from tests.support.runs import logits

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


@pytest.mark.parametrize("run", [grpo, ppo])
def test_a_run_logs_the_same_values_at_the_same_steps(run, tmp_path):
    assert_logs(play(run, tmp_path), run.__name__)


@pytest.mark.parametrize("run", [ppo, lora, sharded])
def test_a_checkpoint_resumes(run, tmp_path):
    assert_logs(resume(run, tmp_path), f"{run.__name__}-resumed")


@pytest.mark.parametrize("run", [ppo, lora, sharded])
def test_a_checkpoint_exports(run, tmp_path):
    assert exported_logits(run, tmp_path) == pytest.approx(read("logits")[run.__name__], abs=1e-5)


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in ("qwen3_moe_lora", "qwen3_5_lora") else pytest.mark.slow) for n in families.RUNS],
)
def test_a_checkpoint_keeps_the_class_and_the_adapted_layers_that_it_had(name, tmp_path):
    expected, found = read(f"reshaped/{name}-exported"), families.exported(name, tmp_path / "exports")
    assert found == expected | {"logits": pytest.approx(expected["logits"], abs=1e-5)}
    assert_logs(families.resume(name, tmp_path), f"reshaped/{name}-resumed")
    last = tmp_path / "checkpoints/last.ckpt"  # which this version wrote
    later = families.exported(name, tmp_path / "later", checkpoint=last)
    assert (later["class"], later["adapter"]) == (expected["class"], expected["adapter"])
    assert logits(GRPO.load_from_checkpoint(last).networks.policy.model)[0, -1].tolist() == pytest.approx(
        later["logits"], abs=1e-5
    )
