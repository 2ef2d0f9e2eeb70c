import pytest
import torch

from tests.backends import simulated
from tests.support.processes import python
from tests.support.runs import TOKENIZER, assert_same
from tests.support.tiny import save_model


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_whole_runs_on_an_accelerator_equal_the_cpus_from_the_base_install(tmp_path):
    for family in ("llama", "gemma2"):
        save_model(tmp_path / family, family, TOKENIZER)
    base_install = "import sys; sys.modules |= dict.fromkeys(['accelerate', 'peft', 'datasets'])"
    result = python("-c", f"{base_install}; from {simulated.__name__} import main; main({str(tmp_path)!r})")
    assert "slower" not in result.stderr

    found = torch.load(tmp_path / "records.pt", weights_only=False)
    for (name, steps, _, tuned), expected in simulated.runs(tmp_path):
        assert tuned == (name != "plain")
        assert expected.gradients[0]
        assert expected.evaluations
        assert_same(found[name, steps, "portable", tuned], expected)
