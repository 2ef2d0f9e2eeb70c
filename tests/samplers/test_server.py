"""VLLMServer against a stand-in that fails in every way that a server does."""

import os
import signal
import time
from itertools import count

import pytest
import torch
from lightning import Callback
from safetensors.torch import load_file

from lit_rl import GRPO, LitRLError, LoRA, Sampling
from lit_rl.checkpoints import find_last_checkpoint
from lit_rl.envs import Agent
from lit_rl.models.weights import published_weights, write_weights
from lit_rl.samplers import VLLM, VLLMServer
from tests.support.agents import PARENTS, rewriting
from tests.support.engines import save_policy
from tests.support.runs import TOKENIZER, fit, make_data, make_module, make_trainer, tiny, validate
from tests.support.sampling import TOKENIZER as AGENTS_TOKENIZER
from tests.support.stand_in import GENERATE, StandIn
from tests.support.tiny import save_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_policy(tmp_path_factory.mktemp("policy"), num_hidden_layers=1)


@pytest.fixture
def server(policy, monkeypatch):
    monkeypatch.setattr("lit_rl.samplers.engines.client.FIRST_WAIT", 0.001)
    with StandIn(policy) as server:
        yield server


def run(server, *callbacks, sampler=None, steps=2, trainer=None, **settings):
    module = make_module(policy=server.name, sampler=sampler or VLLMServer(server.url), group_size=2, **settings)
    return fit(module, make_data(batch_size=2), *callbacks, max_steps=steps, **trainer or {})


class After(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action()


def aborted(body):
    choice = {"token_ids": [5], "logprobs": {"content": [{"logprob": -1.0}]}, "finish_reason": "abort"}
    return 200, {"choices": [choice | {"weight_versions": [{"version": body["cache_salt"], "start": 0, "end": 1}]}]}


def test_errors_and_aborted_completions_that_pass_change_nothing(server):
    expected, calls, failed = run(server), count(), set()

    def once_each(path, body):
        if (path, str(body)) not in failed:
            failed.add((path, str(body)))
            return aborted(body) if path == GENERATE and next(calls) % 2 else (503, {})
        return None

    server.fault = once_each
    found = run(server)
    assert (found.samples, found.metrics) == (expected.samples, expected.metrics)


def restarting(at):
    def fault(server, path, body):
        if path == at:
            server.fault = lambda path, body: None
            server.restart()

    return fault


def taken_over(server, path, body):
    server.version = "lit_rl-model-other:1:0" if path == GENERATE else server.version


FAULTS = {
    "errors": (lambda server, path, body: (500, {"error": "CUDA"}), r"failed 3 times at /pause.*status 500.*CUDA"),
    "aborts": (lambda server, path, body: path == GENERATE and aborted(body), "failed 3 times.*ended by 'abort'"),
    "slow": (lambda server, path, body: path == GENERATE and time.sleep(5), "timeout of 0.2 s"),
    "down": (None, "failed 3 times.*Check that it runs"),
    "restarted": (restarting(GENERATE), "'default', not with .* probably restarted"),
    "restarted in a transfer": (restarting("/update_weight_version"), "restarted while it took new weights"),
    "taken over": (taken_over, "Another run has sent it weights"),
    "too short": (lambda server, path, body: path == GENERATE and (400, {}), "raise its --max-model-len"),
    "no folder": (lambda server, path, body: path == "/collective_rpc" and (500, {}), "be able to read .*lit_rl-model"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_server_that_fails_costs_a_checkpoint_and_says_why(server, tmp_path, name):
    fault, message = FAULTS[name]
    sampler = VLLMServer(server.url, retries=2)

    def begin():
        if fault is None:
            server.__exit__()
        server.fault = lambda path, body: fault(server, path, body)
        if name == "slow":
            sampler._client._timeout = 0.2

    with pytest.raises(LitRLError, match=message):
        run(
            server,
            After(1, begin),
            sampler=sampler,
            trainer={"default_root_dir": tmp_path, "enable_checkpointing": True},
        )
    assert torch.load(find_last_checkpoint(tmp_path))["global_step"] == 1
    assert not list(tmp_path.glob("lit_rl-*"))
    assert server.running.is_set()


def test_a_server_that_restarts_between_steps_gets_the_weights_again(server):
    expected = run(server, lora=LoRA(rank=2), lr=0.1)
    assert not server.adapters
    assert run(server, After(1, server.restart), lora=LoRA(rank=2), lr=0.1).samples == expected.samples


def test_a_signal_in_a_transfer_leaves_the_server_running_and_no_weights_behind(server, tmp_path):
    def signalled(path, body):
        if path == "/collective_rpc":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)

    trainer = {"default_root_dir": tmp_path, "enable_checkpointing": True}
    with pytest.raises(SystemExit) as stop:
        run(server, After(1, lambda: setattr(server, "fault", signalled)), trainer=trainer)
    assert stop.value.code == 143
    assert server.running.is_set()
    assert not list(tmp_path.glob("lit_rl-*"))


def test_the_start_up_check_names_the_server_and_the_cause(server, policy, tmp_path):
    with StandIn(policy, tempered=False) as raw, pytest.raises(LitRLError, match=r"url\[1\].*ignore the temperature"):
        run(server, sampler=VLLMServer([server.url, raw.url]))
    with pytest.raises(LitRLError, match=r"earlier run's weights.*Restart it"):
        run(server, lora=LoRA(rank=2))
    server.name = save_policy(tmp_path, num_hidden_layers=1, seed=1)
    server.restart()
    module = make_module(policy=policy, sampler=VLLMServer(server.url), lora=LoRA(rank=2))
    with pytest.raises(LitRLError, match=f"differ from the trainer's.*Give it the model '{policy}', in float32"):
        fit(module)
    server.fault = lambda path, body: (404, {})
    with pytest.raises(LitRLError, match="VLLM_SERVER_DEV_MODE=1"):
        run(server)


@pytest.mark.parametrize("precision", ["32-true", pytest.param("bf16-mixed", marks=pytest.mark.slow)])
def test_a_server_that_skips_the_adapters_weights_is_found_out_though_a_new_adapter_changes_nothing(server, precision):
    def skipping(path, body):
        if path == GENERATE:
            server.adapters[body["model"]] = server.model

    server.fault = skipping
    with pytest.raises(LitRLError, match="doesn't apply the adapter"):
        run(server, lora=LoRA(rank=2), trainer={"precision": precision})


def test_the_trial_adapter_leaves_no_trace(server):
    def adapter(sampler):
        module = make_module(policy=server.name, sampler=sampler, lora=LoRA(rank=2))
        make_trainer().predict(module, make_data(["a"], validate=True))
        return module.state_dict()

    torch.testing.assert_close(adapter(VLLMServer(server.url)), adapter(None), rtol=0, atol=0)
    assert all(body["is_3d_lora_weight"] for body in server.bodies("/v1/load_lora_adapter"))


@pytest.mark.parametrize(("precision", "lora"), [("bf16-true", None), ("32-true", LoRA(2, base_dtype="bfloat16"))])
def test_weights_in_16_bits_get_an_engine_and_a_tolerance_of_that_type(server, precision, lora):
    sampler, found = VLLMServer(server.url), []
    note = After(1, lambda: found.append(sampler._link.run.dtype))
    run(server, note, sampler=sampler, steps=1, lora=lora, trainer={"precision": precision})
    assert found == [torch.bfloat16]


def test_an_agents_calls_go_to_its_groups_server_also_where_they_rewrite_the_history(tmp_path):
    policy = save_model(tmp_path, tokenizer=AGENTS_TOKENIZER, num_hidden_layers=1)
    with StandIn(policy) as one, StandIn(policy) as other:
        settings = {"sampler": VLLMServer([one.url, other.url]), "environment": Agent(rewriting), "rewards": None}
        module = make_module(policy=policy, tokenizer=None, group_size=2, sampling=Sampling(2), **settings)
        fit(module, make_data(batch_size=1), max_steps=1)
    assert (len(one.bodies(GENERATE)), len(other.bodies(GENERATE))) == (4 + 2 * len(PARENTS), 4)


def test_several_servers_share_the_groups_and_each_version_has_its_salt(server, policy):
    expected = run(server)
    server.calls.clear()
    with StandIn(policy) as other:
        assert run(server, sampler=VLLMServer([f"{server.url}/v1/", other.url])).samples == expected.samples
    for each in (server, other):
        salts = [body["cache_salt"] for body in each.bodies(GENERATE)[-4:]]
        assert salts == [body["new_version"] for body in each.bodies("/update_weight_version") for _ in range(2)]


def test_validation_takes_one_transfer_and_the_trainers_entropy(server):
    def validated(sampler):
        module, data = make_module(policy=server.name, sampler=sampler), make_data(validate=True, val_batch_size=2)
        return validate(module, data)

    assert validated(VLLMServer(server.url)) == pytest.approx(validated(None), abs=1e-5)
    assert len(server.bodies("/collective_rpc")) == 1


def test_top_k_gives_no_log_probabilities_and_is_refused_with_importance_weights(server):
    sampling = Sampling(3, top_k=2)
    (metrics,) = run(server, sampling=sampling, steps=1).metrics
    assert "train/logprob_gap" not in metrics
    assert metrics["train/kl"] == pytest.approx(0, abs=1e-5)
    for correction in ({"max_staleness": 1}, {"importance_cap": 2}, {"max_sequence_ratio": 2}):
        with pytest.raises(LitRLError, match=r"would bias.*top_p to 1"):
            run(server, sampling=sampling, **correction)


def test_ids_that_name_no_token_are_drawn_again(tmp_path):
    with StandIn(save_policy(tmp_path, num_hidden_layers=1, vocab_size=2 * len(TOKENIZER))) as server:
        record = run(server, steps=1)
    assert max(token for _, tokens in record.samples[0] for token in tokens) < len(TOKENIZER)
    assert len(server.bodies(GENERATE)) > 8
    assert record.logged("logprob_gap")[0] < 1e-5


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VLLMServer("localhost:8000"), "like http://"),
        (lambda: VLLMServer([]), "like http://"),
        (lambda: VLLMServer(retries=-1), "retries 0 or more"),
        (lambda: VLLM({"tensor_parallel_size": 2}), "use VLLMServer"),
        (lambda: make_module(max_staleness=1, sampler=VLLM()), "Set sampler to a LocalSampler or a VLLMServer"),
        (lambda: make_module(sampler="vllm"), "sampler must be an instance"),
        (lambda: fit(make_module(policy=tiny("t5"), sampler=VLLMServer())), "no encoder-decoder"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(LitRLError, match=message):
        make()


def test_a_checkpoint_does_not_choose_where_weights_are_sent(server, tmp_path):
    run(server, steps=1, max_staleness=1, trainer={"default_root_dir": tmp_path, "enable_checkpointing": True})
    server.calls.clear()
    module = GRPO.load_from_checkpoint(find_last_checkpoint(tmp_path), trusted=True)
    validate(module)
    assert not server.calls


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_weights_that_travel_are_those_that_save_pretrained_writes(tmp_path, monkeypatch, family):
    monkeypatch.setattr("lit_rl.models.weights.FILE_BYTES", 2e4)
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8} if "moe" in family else {}
    model = tiny(family, tie_word_embeddings=True, **experts)
    model.save_pretrained(tmp_path / "saved")
    write_weights(model, published_weights(model, torch.float32), tmp_path / "sent")
    files = [load_file(file) for file in (tmp_path / "sent").iterdir()]
    assert len(files) > 2
    sent = {name: weight for file in files for name, weight in file.items()}
    torch.testing.assert_close(sent, load_file(tmp_path / "saved/model.safetensors"), rtol=0, atol=0)
