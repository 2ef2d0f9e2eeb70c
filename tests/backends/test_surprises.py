"""What users do with torch's modules works on every back end as it does on the model's own forward."""

import pytest
import torch

from lit_rl import LitRLWarning, backends
from lit_rl.backends.cuda.card import Card
from lit_rl.models import scorer
from tests.support.naive import CPU, assert_same_gradient, gradients, make_network, random_episodes
from tests.support.networks import VOCABULARY, build
from tests.support.runs import assert_same, fit, make_module, tiny

EPISODES = random_episodes(VOCABULARY, turns=2)


@pytest.fixture(params=["cpu", "portable", "cuda"])
def backend(request, on_backend):
    on_backend(request.param)


def gradient(model, tuned):
    model.zero_grad()
    make_network(model, tuned)(EPISODES).logprobs.sum().backward()
    return gradients(model)


HOOKS = {
    "forward": lambda module: module.register_forward_hook(lambda _, inputs, output: 2 * output),
    "forward pre": lambda module: module.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],)),
    "backward": lambda module: module.register_full_backward_hook(lambda _, d_inputs, __: (2 * d_inputs[0],)),
    "backward pre": lambda module: module.register_full_backward_pre_hook(lambda _, d_outputs: (2 * d_outputs[0],)),
    "weight": lambda module: module.weight.register_hook(lambda gradient: 2 * gradient),
    "accumulated": lambda module: module.weight.register_post_accumulate_grad_hook(
        lambda weight: setattr(weight, "grad", 2 * weight.grad)
    ),
    "global": lambda module: torch.nn.modules.module.register_module_forward_hook(
        lambda called, inputs, output: 2 * output if called is module else None
    ),
}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("part", ["lm_head", "model.layers.1.mlp.up_proj"])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_takes_effect(monkeypatch, part, hook):
    monkeypatch.setattr(scorer, "HOOKED_HEAD_LOGITS", 20 * VOCABULARY)
    model = tiny(tie_word_embeddings=False)
    without = gradient(model, False)
    with HOOKS[hook](model.get_submodule(part)):
        expected = gradient(model, False)
        assert (expected - without).norm() > 0.01 * without.norm()
        assert_same_gradient(gradient(model, True), expected)


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
@pytest.mark.parametrize("part", ["lm_head", "model.layers.1.mlp.up_proj"])
def test_a_hook_that_is_added_during_a_run_acts_on_sampling_too(part):
    module = make_module()
    module.on_train_epoch_start = lambda: HOOKS["forward"](module.networks.policy.model.get_submodule(part))
    assert all(metrics["train/logprob_gap"] < 1e-5 for metrics in fit(module).metrics)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("every", [1, 5], ids=["all weights", "some"])
def test_autograd_grad_gives_the_gradient_and_leaves_none_behind(every):
    model = tiny(tie_word_embeddings=True)
    gradient(model, False)
    weights = list(model.parameters())[::every]
    expected = torch.cat([weight.grad.flatten() for weight in weights])
    model.zero_grad()
    found = torch.autograd.grad(make_network(model, True)(EPISODES).logprobs.sum(), weights)
    assert_same_gradient(torch.cat([each.flatten() for each in found]), expected)
    assert all(weight.grad is None for weight in model.parameters())

    make_network(model, True)(EPISODES).logprobs.sum().backward(inputs=weights)
    assert [weight.grad is not None for weight in model.parameters()].count(True) == len(weights)


@pytest.mark.usefixtures("backend")
def test_a_block_may_be_compiled_during_a_run():
    model = tiny()
    expected = gradient(model, False)
    model.model.layers[0].compile(backend="eager")
    assert_same_gradient(gradient(model, True), expected)


def test_a_model_that_comes_compiled_trains_and_exports_under_its_own_names():
    policy = tiny()
    policy.model.layers[0] = torch.compile(policy.model.layers[0], backend="eager")
    policy.model.layers[1].compile(backend="eager")
    module = make_module(policy=torch.compile(policy, backend="eager"))
    with pytest.warns(LitRLWarning, match="torch.compile was undone"):
        found = fit(module, max_steps=1)
    assert module.networks.policy.tuned
    assert_same(found, fit(make_module(), max_steps=1))


@pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")
def test_cudnn_is_kept_out_of_attention_during_a_step_only():
    seen, module = [], make_module(policy=build("gpt2"))
    module.on_before_backward = lambda loss: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    fit(module, max_steps=1)
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ([False], True)


@pytest.mark.parametrize(("device", "name"), [("cpu", "cpu"), ("cuda:1", "cuda"), ("mps", "portable")])
def test_the_device_chooses_the_back_end_and_one_setting_turns_all_compiling_off(monkeypatch, device, name):
    monkeypatch.setattr(Card, "of", lambda device: Card())
    backend = backends.choose(torch.device(device), compile=False)
    assert backend.name == name
    assert set(backend.off) == {*backend.scoring_paths, *backend.decoding_paths}
    assert not backends.choose(CPU).off
