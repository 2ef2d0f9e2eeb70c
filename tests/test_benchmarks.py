import sys
import time
from importlib.util import find_spec

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoTokenizer

from benchmarks import gpu, host, staleness
from benchmarks.bandwidth import decoding_bytes
from benchmarks.flops import forward_flops
from benchmarks.processes import JobFailed, run_job
from benchmarks.synthetic import random_rows, save_policy
from tests.support.processes import python
from tests.support.tiny import make_model


def table(text):
    lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| "))
    columns, *rows = lines
    return {tuple(row[:2]): dict(zip(columns, row, strict=True)) for row in rows}


@pytest.mark.parametrize(("family", "sizes"), [("qwen3", {"head_dim": 16}), ("llama", {}), ("gpt2", {})])
def test_flops_are_those_that_torch_counts_in_decoding_token_by_token(family, sizes):
    model = make_model(family, **sizes)
    model.set_attn_implementation("eager")
    completions = [((5, 6, 7), 4), ((5, 6, 7), 2), ((8, 9), 1)]

    def counted(tokens):
        cache = None
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            for _ in range(tokens):
                cache = model.base_model(torch.tensor([[5]]), cache=cache, use_cache=True).past_key_values
        return counter.get_total_flops()

    with FlopCounterMode(display=False) as head:
        model.lm_head(torch.zeros(4 + 2 + 1, 32))
    body = counted(3 + 3) + counted(3 + 1) - counted(3) + counted(2)  # the shared prompt runs once
    assert forward_flops(model, completions, with_head=False) == pytest.approx(body, rel=2e-3)  # rotations are left out
    assert forward_flops(model, completions) - forward_flops(model, completions, False) == head.get_total_flops()


def test_bytes_are_those_of_reading_a_real_cache_at_each_position():
    model = make_model("qwen3", head_dim=16, tie_word_embeddings=True).bfloat16()
    completions = [((5, 6, 7), 4), ((5, 6, 7), 2), ((8, 9), 1)]
    layers = model(torch.tensor([[5]]), use_cache=True).past_key_values.layers
    token = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    weights = sum(weight.nbytes for weight in model.parameters()) - model.model.norm.weight.nbytes
    expected = 0
    for position in range(4):
        running = [prompt for prompt, length in completions if position < length]
        expected += weights + token * (sum(map(len, set(running))) + position * len(running))
    assert decoding_bytes(model, completions) == expected


def test_the_full_case_has_the_work_of_qwen3_0_6b():
    work = gpu.necessary_work(gpu.GRPO | gpu.CASES["full"] | {"precision": "bf16-mixed"})
    body, head, token = 440.4e6, 155.6e6, 114_688  # weights, and the bytes of a token's keys and values
    assert work["tokens"] == 512 * 1024
    assert work["bytes"] == pytest.approx(1024 * (2 * (body + head) + token * (64 * 200 + 512 * 511.5)), rel=1e-4)
    attention = 4 * 28 * 2048 * (64 * 200 * 100 + 512 * 1024 * 712)
    forward = 2 * body * (64 * 200 + 512 * 1024) + 2 * head * 512 * 1024 + attention
    assert work["flops"] == pytest.approx(4 * forward, rel=2e-3)


def test_random_prompts_have_the_length_asked_for_and_nothing_stops_them(tmp_path):
    config = AutoConfig.for_model(**gpu.TOY_QWEN3)
    save_policy(tmp_path, config)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert [len(tokenizer.encode(row["prompt"])) for row in random_rows(config, 3, 20)] == [20] * 3
    assert tokenizer.eos_token_id >= config.vocab_size


def test_a_job_says_why_it_gave_no_result():
    with pytest.raises(JobFailed, match=r"status 1; .*missing\.log ends: .*No module named"):
        run_job("missing", "missing", {})
    with pytest.raises(JobFailed, match="stopped at its limit"):
        run_job("run_lit_rl", "slow", {}, seconds=0.1)


def test_a_slow_or_short_peer_costs_only_its_own_row(monkeypatch, capsys):
    clock = [0.0]

    def fake_job(script, label, settings, environment, seconds):
        clock[0] += seconds
        if "portable" in label:
            raise JobFailed("stopped at its limit")
        tokens = gpu.turn_lengths(settings).sum() - ("generate_batch" in label)
        step = {"seconds": 4.0, "sample": 2.0, "score": 0.5, "tokens": tokens}
        return {"steps": [step, step], "peak_gb": 1, "start_up": 1, "notes": ["OFF: a path (a | b\nc)"]}

    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(gpu, "run_job", fake_job)
    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    cases = {case: gpu.GRPO | size | {"precision": "32-true"} for case, size in gpu.TOY_CASES.items()}
    assert gpu.compare(cases, gpu.necessary_work(cases["full"]), deadline=460)
    rows = table(capsys.readouterr().out)
    assert clock[0] == pytest.approx(460)
    assert rows["small", "portable"]["Notes"] == "NO RESULT: stopped at its limit"
    assert rows["small", "generate_batch"]["Notes"] == "NO RESULT: drew 511 tokens a step, not 512"
    assert rows["small", "TRL"]["Update"] == "1.50"
    full = rows["full", "lit_rl"]
    assert (full["Of bandwidth"], full["Of matrix rate"], full["Notes"]) == ("50.0%", "50.0%", "OFF: a path (a / b c)")


def test_without_a_gpu_it_points_to_the_toy(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "no CUDA GPU. Pass --toy" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_toy_size_fills_every_row():
    output = python("-m", "benchmarks.gpu", "--toy", "--minutes=28").stdout  # so that a busy machine stops nothing
    assert "Measured limits" in output
    rows = table(output)
    assert list(rows) == [run[:2] for run in gpu.RUNS]
    for case, name in [("small", "TRL"), ("long", "vLLM")]:
        if not all(map(find_spec, gpu.NEEDS[name])):
            assert "not installed" in rows.pop((case, name))["Notes"]
    of_training = {"Seconds a step", "Score", "Update", "Tokens a second", "Of matrix rate"}
    for (_, name), row in rows.items():
        empty = {column for column, cell in row.items() if cell == "–"}
        assert empty == (of_training if name == "generate_batch" else set()), row
    assert "fast paths on" in rows["full", "lit_rl"]["Notes"]
    assert "compile is false" in rows["small", "portable"]["Notes"]


def test_the_staleness_benchmark_runs(capsys):
    staleness.main(["--seconds", "0.01", "--steps", "1"])
    assert capsys.readouterr().out.count("steps a minute") == 3


@pytest.mark.parametrize(("options", "expected"), [({"turns": 4}, 8 * 20), ({"longest": 40}, 7 * 20 + 40)])
def test_the_host_benchmark_plays_every_turn_at_its_length(options, expected):
    tokens, seconds, _ = host.measure(host.Case(tokens=20, episodes=8, **options), steps=2)
    assert tokens == expected
    assert seconds > 0
