"""What must hold of the real vLLM. The tests that take a `server` also hold the stand-in to it."""

import threading
from pathlib import Path

import pytest
import torch
from lightning import Callback

from lit_rl import PPO, LitRLError, Sampling
from lit_rl.samplers import VLLM, VLLMServer
from lit_rl.samplers.engines.client import GENERATE
from lit_rl.types import StopReason
from tests.support.engines import SMALL, real_server, save_policy
from tests.support.runs import TOKENIZER, Echo, fit, make_data, make_module, make_trainer, samples
from tests.support.stand_in import StandIn

pytestmark = pytest.mark.timeout(900)
LONG = [(letters * 100)[:300] for letters in ("abc", "de f", "gha")]  # over two of the prefix cache's blocks


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.slow)])
def kind(request):
    return request.param


@pytest.fixture(scope="module", params=[None, {"rank": 4}], ids=["weights", "lora"])
def lora(request):
    return request.param


@pytest.fixture(scope="module")
def server(kind, lora, policy, tmp_path_factory):
    if kind == "real":
        with real_server(tmp_path_factory.mktemp("server"), policy, lora=lora) as url:
            yield url
    else:
        with StandIn(policy) as stand_in:
            yield stand_in.url


def assert_samples_what_it_scores(policy, sampler, lora, steps=5):
    module = make_module(policy=policy, sampler=sampler, lora=lora, lr=1e-2, group_size=3)
    record = fit(module, make_data(LONG, batch_size=2), max_steps=steps)
    assert max(record.logged("logprob_gap")) < 1e-4
    assert record.logged("kl")[-1] != pytest.approx(0, abs=1e-2)  # so stale weights would have shown
    assert record.logged("staleness") == [0] * steps


def assert_skipped_transfer_stops(policy, sampler, lora):
    transfer = sampler._transfer

    def skipping(policy, label):
        if label.version != 1:
            transfer(policy, label)
        elif isinstance(sampler, VLLM):
            sampler._llm.wake_up()

    sampler._transfer = skipping
    with pytest.raises(LitRLError, match=r"sampled with the weights .*:0', not with .*:1'. It missed a transfer"):
        fit(make_module(policy=policy, sampler=sampler, lora=lora))


def test_a_server_samples_what_the_trainer_scores(policy, server, lora, tmp_path):
    assert_samples_what_it_scores(policy, VLLMServer(server, tmp_path), lora)
    assert not list(tmp_path.iterdir())


def test_a_transfer_that_a_server_misses_stops_the_run(policy, server, lora):
    assert_skipped_transfer_stops(policy, VLLMServer(server), lora)


def test_a_server_ends_turns_where_the_local_sampler_does(policy, server, lora):
    def episodes(sampler, sampling):
        module = make_module(policy=policy, sampler=sampler, lora=lora, val_sampling=sampling)
        batches = make_trainer().predict(module, make_data(validate=True))
        return [episode.steps[0] for batch in batches for episode in batch]

    greedy = Sampling(6, temperature=0)
    for ours, local in zip(episodes(VLLMServer(server), greedy), episodes(None, greedy), strict=True):
        assert (ours.action_ids, ours.stop_reason) == (local.action_ids, local.stop_reason)
    steps = episodes(VLLMServer(server), Sampling(40, temperature=2, stop=["b", "c", "fg"]))
    assert {step.stop_reason for step in steps} == {StopReason.STOP_STRING, StopReason.STOP_TOKEN}
    for step in steps:
        assert not {"b", "c"} & set(step.action[:-1])
        assert step.action.endswith(("b", "c", "fg")) == (step.stop_reason == StopReason.STOP_STRING)


@pytest.mark.slow
def test_a_turn_that_meets_new_weights_says_which_drew_each_token(policy, server, lora):
    """Each token's log-probability is that of the version that it names, so nothing cached outlived its weights."""
    sampler, turns, models = VLLMServer(server), [], {}
    endless = Sampling(150, temperature=1.0)

    class Interrupt(Callback):
        def on_validation_batch_end(self, trainer, module, outputs, *_):
            link, client = sampler._link, sampler._client
            parameters = {"max_tokens": endless.max_new_tokens, "temperature": 1.0, "seed": 0, "logprobs": 0}
            parameters |= {"ignore_eos": True, "stop_token_ids": [], "stop": [], "top_k": 0}
            body = {"model": sampler._adapter, "token_ids": TOKENIZER(LONG[0])["input_ids"]}
            models[str(link.label)] = module.networks.blueprint.snapshot(clone=True)
            future = client.start(client.call(server, GENERATE, body | {"sampling_params": parameters}))
            while not future.done():
                threading.Event().wait(0.1)
                for weight in module.parameters():
                    weight.data += weight.requires_grad * 0.02 * torch.randn_like(weight)
                sampler.update_weights(None, 0)
                models[str(link.label)] = module.networks.blueprint.snapshot(clone=True)
            turns.append((body["token_ids"], future.result()["choices"][0]))

    module = make_module(policy=policy, sampler=sampler, lora=lora)
    make_trainer(Interrupt(), inference_mode=False).validate(module, make_data(["a"], validate=True), verbose=False)
    ((prompt, choice),) = turns
    tokens = torch.tensor(choice["token_ids"])
    found = torch.tensor([entry["logprob"] for entry in choice["logprobs"]["content"]])
    expected = {
        version: models[version](torch.tensor([prompt + tokens.tolist()])).logits[0, len(prompt) - 1 : -1]
        for version in {span["version"] for span in choice["weight_versions"]}
    }
    assert len(expected) > 1
    for span in choice["weight_versions"]:
        part = slice(span["start"], span["end"])
        own = expected[span["version"]].log_softmax(-1).gather(1, tokens[:, None])[part, 0]
        torch.testing.assert_close(found[part], own, atol=1e-3, rtol=0)


def test_ppo_plays_environments_ahead_on_a_server(policy, server, lora):
    module = make_module(PPO, policy, sampler=VLLMServer(server), lora=lora, environment=Echo, max_staleness=2)
    record = fit(module, make_data(validate=True, batch_size=2), max_steps=4, val_check_interval=2)
    assert record.logged("staleness")[0] == 0
    assert 0 < max(record.logged("staleness")) <= 2
    assert len(record.evaluations) == 2


@pytest.fixture
def in_process():
    pytest.importorskip("vllm")
    return VLLM(SMALL)


@pytest.mark.slow
def test_an_engine_in_the_process_samples_what_the_trainer_scores(policy, in_process, lora, tmp_path):
    assert_samples_what_it_scores(policy, in_process, lora)
    assert not list(Path.cwd().iterdir())


@pytest.mark.slow
def test_a_transfer_that_an_engine_in_the_process_misses_stops_the_run(policy, in_process, lora):
    assert_skipped_transfer_stops(policy, in_process, lora)


@pytest.mark.slow
def test_an_engine_in_the_process_serves_ppo_environments_validation_and_predict(policy, in_process):
    module, data = make_module(PPO, policy, sampler=in_process, environment=Echo), make_data(validate=True)
    record = fit(module, data, max_steps=2, val_check_interval=2)
    assert max(record.logged("logprob_gap")) < 1e-4
    assert record.evaluations[0]["val/entropy"] > 0
    assert samples(make_trainer().predict(module, data)[0]) == record.validated
