"""The first release's checkpoints still work, and its runs log the same. tests/scaling has these on two processes."""

import pytest

from tests.released.runs import assert_logs, exported_logits, grpo, lora, play, ppo, read, resume, sharded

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
