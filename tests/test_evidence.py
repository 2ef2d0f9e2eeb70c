"""The experiments of docs/results/learning.md."""

import json
import re
from itertools import product
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import beside_trl, critic, optimum, skill, teacher
from benchmarks.word_problems import OPERATIONS, QUESTIONS, TEST, TRAINING, calculate, problems
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")


def test_rloo_ends_near_the_known_optimum():
    result = optimum.train("RLOO", beta=0.5, seed=0, steps=40)
    assert optimum.best_rate(result["start"]["rate"], 0.5) == pytest.approx(0.467, abs=1e-3)  # from 0.106
    assert result["end"]["rate"] == pytest.approx(0.467, abs=0.06)
    assert result["end"]["kl"] < result["start"]["kl"] / 5


def test_the_enumerated_values_are_the_means_of_sampled_returns():
    """The reference is a plain loop that plays the task, and that counts how often it passes each short prefix."""
    torch.manual_seed(0)
    config = LlamaConfig(**critic.CONFIG.to_diff_dict() | {"initializer_range": 0.15, "num_hidden_layers": 1})
    policy, reference = (LlamaForCausalLM(config).requires_grad_(False) for _ in range(2))
    values, chances = critic.true_values(policy, reference)
    ids, returns = torch.tensor(critic.WORDS).repeat(2000)[:, None], torch.zeros(8000, critic.LENGTH)
    for place in range(critic.LENGTH):
        ours, theirs = (model(ids).logits[:, -1].log_softmax(dim=-1) for model in (policy, reference))
        stopped = ids[:, -1:] == critic.STOP
        drawn = ours.exp().multinomial(1).masked_fill(stopped, critic.STOP)
        returns[:, : place + 1] -= critic.KL_COEF * (ours - theirs).gather(1, drawn) * ~stopped
        ids = torch.cat([ids, drawn], dim=1)
    returns += torch.tensor(critic.adds_up(ids[:, 0].tolist(), ids[:, 1:].tolist()))[:, None]
    for place, prefix in enumerate([*product(critic.WORDS), *product(critic.WORDS, repeat=2)]):
        passed = returns[(ids[:, : len(prefix)] == torch.tensor(prefix)).all(dim=1), len(prefix) - 1]
        assert len(passed) / len(ids) == pytest.approx(chances[place].item(), abs=0.01)
        assert abs(passed.mean() - values[place]) < 4 * passed.std() / len(passed) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["The defaults", "A separate critic"])
def test_the_critic_explains_most_of_the_true_values_variance(name):
    assert critic.train(critic.VARIANTS[name], seed=0, steps=critic.STEPS)["explained"] >= 0.8


def test_the_calculator_solves_every_problem_from_the_numbers_in_it():
    for row in (row for wordings in (QUESTIONS, TRAINING, TEST) for row in problems(wordings, 2)):
        assert int(calculate(row["expression"])) == int(row["answer"]) == eval(row["expression"])
        assert {*re.findall(r"\d+", row["prompt"][0]["content"])} == {*row["expression"].split()} - {*OPERATIONS}


def test_no_sentence_of_a_test_wording_is_trained_on():
    def sentences(*sets):
        return {part for each in sets for texts in each.values() for text in texts for part in text.split(". ")}

    assert not sentences(TEST) & sentences(QUESTIONS, TRAINING)


def with_tiny_models(name, policy):
    if name == "teacher":
        term = {"class_path": "lit_rl.losses.Distillation", "init_args": {"teacher": policy}}
        brief = ["--trainer.max_steps=2", "--trainer.limit_val_batches=1"]
        return teacher, [f"--model.policy={policy}", f"--model.losses={json.dumps([term])}", *brief]
    if name == "critic":
        return critic, ["--steps=1", "--seeds=0"]
    if name == "optimum":
        return optimum, ["--steps=1", "--seeds=0", "--betas=1"]
    return {"skill": skill, "beside_trl": beside_trl}[name], ["--toy", "--seeds=0", f"--policy={policy}"]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "rows"), [("optimum", 1), ("critic", 4), ("skill", 4), ("teacher", 3), ("beside_trl", 2)]
)
@pytest.mark.usefixtures("command_line")
def test_an_experiment_prints_its_table_and_repeats_no_finished_run(name, rows, capsys):
    script, arguments = with_tiny_models(name, save_model("policy", max_position_embeddings=2048))

    def run():
        script.main(arguments)
        table = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
        return table, {path: path.stat().st_mtime_ns for path in Path("runs").rglob("*.json")}

    first = run()
    assert len(first[0]) == 1 + rows
    assert run() == first
