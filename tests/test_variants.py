"""What all objectives, advantages and aggregations have in common: checked arguments, a repr, and YAML."""

import pytest
from jsonargparse import ArgumentParser

from lit_rl.advantages import GAE, GDPO, RLOO, Advantage, GroupNormalized, MaxRL, ReinforcePlusPlus
from lit_rl.aggregations import Aggregation, FixedLength, SequenceMean, TokenMean
from lit_rl.errors import LitRLError
from lit_rl.objectives import CISPO, DPPO, GSPO, SAPO, Clipped, Objective


@pytest.mark.parametrize(
    ("base", "variant", "arguments"),
    [
        (Objective, Clipped, {"epsilon_high": 0.28, "dual_clip": 3.0}),
        (Objective, GSPO, {"epsilon_high": 4e-4}),
        (Objective, CISPO, {"cap": 2.0}),
        (Objective, SAPO, {"tau_negative": 1.1}),
        (Objective, DPPO, {"divergence": "kl", "delta_high": 0.1}),
        (Aggregation, TokenMean, {}),
        (Aggregation, SequenceMean, {}),
        (Aggregation, FixedLength, {"length": 20}),
        (Advantage, GroupNormalized, {"scale": "none", "credit": "episode"}),
        (Advantage, RLOO, {}),
        (Advantage, MaxRL, {"lowest": -1.0}),
        (Advantage, ReinforcePlusPlus, {"baseline": True}),
        (Advantage, GDPO, {"epsilon": 1e-4}),
        (Advantage, GAE, {"lam": 0.9, "whiten": False}),
        (Advantage, GAE, {"lam": "adaptive", "length_alpha": 0.1, "critic_lam": 0.9}),
    ],
)
def test_it_loads_by_class_path_and_survives_a_dump(base, variant, arguments):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--choice", type=base | None)
    class_path = f"{variant.__module__}.{variant.__name__}"
    config = parser.parse_object({"choice": {"class_path": class_path, "init_args": arguments}})
    loaded = parser.instantiate(parser.parse_string(parser.dump(config))).choice
    assert loaded == variant(**arguments)
    assert eval(repr(loaded)) == loaded


@pytest.mark.parametrize(
    ("variant", "name", "value"),
    [
        (Clipped, "epsilon", 0),
        (Clipped, "epsilon_high", -0.1),
        (Clipped, "dual_clip", 1),
        (GSPO, "epsilon", 2),
        (CISPO, "cap", 0.2),
        (SAPO, "tau_positive", 0),
        (SAPO, "tau_negative", 0),
        (DPPO, "delta", 0),
        (DPPO, "delta_high", -1),
        (DPPO, "divergence", "js"),
        (DPPO, "cap", 0.5),
        (MaxRL, "lowest", float("-inf")),
        (FixedLength, "length", 0),
        (GroupNormalized, "scale", "std"),
        (GroupNormalized, "credit", "token"),
        (GroupNormalized, "epsilon", 0),
        (RLOO, "credit", "token"),
        (GDPO, "epsilon", 0),
        (GAE, "gamma", 1.1),
        (GAE, "lam", -1),
        (GAE, "lam", "long"),
        (GAE, "critic_lam", 2),
        (GAE, "length_alpha", 0),
    ],
)
def test_a_bad_argument_is_refused_by_name(variant, name, value):
    with pytest.raises(LitRLError, match=f"^{name} .*{value}"):
        variant(**{name: value})
