"""Precisions and devices. A test that takes `device` runs on the CPU, and on CUDA where there is one."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from safetensors.torch import load_file

from lit_rl import GRPO, PPO, LoRA, Sampling
from lit_rl.callbacks import AdaptiveKLController, RefreshReference
from tests.support.runs import Echo, Run, assert_same, fit, make_data, make_module, tiny, validate
from tests.support.sampling import requests, sample

pytestmark = pytest.mark.filterwarnings("ignore::lit_rl.LitRLWarning")

DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
either_module = pytest.mark.parametrize("algorithm", [GRPO, PPO])


def on(device, precision, scale=256.0):
    """Trainer settings. Given only its name, Lightning turns 16-mixed into bf16-mixed on a CPU."""
    if precision != "16-mixed":
        return {"accelerator": device, "precision": precision}
    return {"accelerator": device, "plugins": MixedPrecision(precision, device, torch.amp.GradScaler(device, scale))}


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


@either_module
@pytest.mark.parametrize("precision", DTYPES)
def test_mixed_precision_computes_in_16_bits_on_fresh_fp32_weights(algorithm, precision, device):
    policy, passes = tiny(), set()

    def note(layer, inputs, output):  # copies of the policy inherit the hook
        passes.add((layer.weight.requires_grad, layer.weight.dtype, output.dtype))

    policy.model.layers[0].mlp.down_proj.register_forward_hook(note)
    module = make_module(algorithm, policy, epochs=2, lr=1e-2)
    module.on_train_start = passes.clear  # the start-up check runs in fp32
    record = fit(module, max_steps=2, **on(device, precision))

    half = DTYPES[precision]
    assert passes == {(True, torch.float32, half), (False, half, half)}  # training; the reference and decoding
    assert {weight.dtype for weight in module.parameters()} == {torch.float32}
    for metrics in record.metrics:
        assert metrics["train/updates"] == 2
        assert metrics["train/policy_kl"] > 1e-3  # the second update saw the first
        assert metrics["train/logprob_gap"] < 0.03  # and the sampler saw both


@pytest.mark.parametrize("precision", DTYPES)
def test_mixed_precision_gradients_are_those_of_fp32_unscaled_and_clipped(precision, device):
    def run(**trainer):  # one likeliest token, so that rounding changes no sample
        sampling = Sampling(max_new_tokens=2, top_k=1)
        return fit(
            make_module(PPO, tiny(seed=2), sampling=sampling, max_grad_norm=0.1, kl_coef=0), max_steps=1, **trainer
        )

    found, expected = run(**on(device, precision)), run()
    ours, theirs = flat(found.gradients[0]), flat(expected.gradients[0])
    assert found.samples == expected.samples
    assert found.metrics[0]["train/grad_norm"] == pytest.approx(expected.metrics[0]["train/grad_norm"], rel=0.05)
    assert ours.norm() == pytest.approx(0.1, rel=1e-3)
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_logits_far_from_0_lose_little_in_bf16(device):
    policy = tiny("gpt2", tie_word_embeddings=False)
    policy.transformer.ln_f.bias.data[0] = 100  # as in the real GPT-2, one feature moves every logit alike
    policy.lm_head.weight.data[:, 0] = -1
    (metrics,) = fit(make_module(policy=policy), max_steps=1, **on(device, "bf16-mixed")).metrics
    assert metrics["train/logprob_gap"] < 0.02


def test_layers_that_a_model_keeps_in_fp32_stay_so_under_16_mixed(device):
    policy, passes = tiny("t5"), set()
    for name in ("wi", "wo"):  # T5's second overflows in fp16
        getattr(policy.decoder.block[0].layer[-1].DenseReluDense, name).register_forward_hook(
            lambda layer, _, output, name=name: passes.add((name, layer.weight.requires_grad, output.dtype))
        )
    module = make_module(policy=policy)
    fit(module, max_steps=1, **on(device, "16-mixed"))
    kinds = {"wi": torch.float16, "wo": torch.float32}
    assert passes == {(name, trains, dtype) for name, dtype in kinds.items() for trains in (True, False)}

    module.save_pretrained("out")
    saved = load_file("out/model.safetensors")
    assert {name: saved[f"decoder.block.0.layer.2.DenseReluDense.{name}.weight"].dtype for name in kinds} == kinds


@pytest.mark.usefixtures("unchecked")
def test_decoding_keeps_attentions_scores_in_fp32(on_backend, device):
    on_backend("portable")
    policy = tiny(attention_bias=True)
    for layer in policy.model.layers:  # in the pair that rotates least, so that all scores are 90,000 and overflow fp16
        layer.self_attn.q_proj.bias.data[3::8] = layer.self_attn.k_proj.bias.data[3::8] = 500
    completions = sample(policy.to(device), requests(), dtype=torch.float16)
    assert all(-20 < logprob <= 0 for completion in completions for logprob in completion.logprobs)


def test_a_step_logs_its_speed_and_memory(device):
    module = make_module()
    record = fit(module, max_steps=1, accelerator=device)
    logged, tokens = module.trainer.callback_metrics, sum(len(context) for _, context in record.samples[0])
    assert logged["perf/tokens_per_second"] * logged["time/step"] == pytest.approx(tokens, rel=1e-4)
    assert logged["perf/sampled_tokens_per_second"] * logged["time/sample"] == pytest.approx(tokens, rel=1e-4)
    assert 0 < logged["perf/peak_memory_gb"] <= 1.001 * module.networks.backend.peak_memory() / 1e9


@pytest.mark.filterwarnings("error:.*not finite")
def test_the_loss_scaler_skips_overflows_quietly_and_every_rollout_counts(device):
    module = make_module(epochs=4)
    record = fit(module, max_steps=3, **on(device, "16-mixed", scale=2.0**21))
    skipped = sum(metrics["train/skipped_updates"] for metrics in record.metrics)
    assert 0 < skipped < 12
    assert len(record.gradients) == 12 - skipped
    assert module.trainer.precision_plugin.scaler.get_scale() == 2.0 ** (21 - skipped)
    assert module.global_step == 3
    assert all(weight.isfinite().all() for weight in module.parameters())


@either_module
def test_bf16_true_warns_and_runs(algorithm, device):
    module = make_module(algorithm, lr=1e-2)
    with pytest.warns(match="rounds small updates away"):
        record = fit(module, make_data(validate=True), max_steps=3, **on(device, "bf16-true"))
    assert {weight.dtype for weight in module.parameters()} == {torch.bfloat16}
    assert all(metrics["train/updates"] == 1 and metrics["train/logprob_gap"] < 0.05 for metrics in record.metrics)
    assert record.evaluations == [pytest.approx(module.last_evaluation)]


def test_a_later_trainer_brings_its_own_precision():
    module = make_module()
    validate(module)
    assert fit(module, max_steps=1, precision="bf16-mixed").metrics[0]["train/logprob_gap"] > 1e-5


@pytest.mark.parametrize(
    ("algorithm", "precision", "lora"),
    [
        (GRPO, "bf16-mixed", LoRA(rank=2)),
        (PPO, "16-mixed", None),
        pytest.param(PPO, "32-true", None, marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_goes_on_as_the_unbroken_one(algorithm, precision, lora, device):
    def run(steps, ckpt_path=None):
        module, callbacks = make_module(algorithm, lora=lora), [AdaptiveKLController(horizon=20), RefreshReference(2)]
        return fit(module, None, *callbacks, max_steps=steps, ckpt_path=ckpt_path, **on(device, precision))

    run(2).trainer.save_checkpoint("two.ckpt")
    last = SimpleNamespace(**{name: values[2:] for name, values in vars(run(3)).items() if isinstance(values, list)})
    assert_same(run(3, "two.ckpt"), last, tolerance=0 if device == "cpu" else 1e-2)  # CUDA adds in any order


@pytest.mark.gpu
@pytest.mark.timeout(900)
@either_module
@pytest.mark.parametrize("compile", [True, False])
def test_cuda_makes_the_run_of_the_cpu(algorithm, compile):
    settings = {"environment": Echo, "micro_batch_tokens": 256, "cache_gb": 0.01, "compile": compile}
    ours, theirs = (make_module(algorithm, tiny(head_dim=64), **settings) for _ in range(2))
    assert_same(fit(ours, accelerator="cuda"), fit(theirs), tolerance=1e-3)
    assert bool(ours.networks.backend.off) != compile, ours.networks.backend.off


@pytest.mark.gpu
@pytest.mark.timeout(900)
def test_a_deterministic_trainer_repeats_a_run_on_cuda_bit_for_bit():
    def run():
        module = make_module(policy=tiny(head_dim=64), environment=Echo, micro_batch_tokens=256, cache_gb=0.01)
        return fit(module, accelerator="cuda", precision="bf16-mixed", deterministic=True)

    try:
        assert_same(run(), run(), tolerance=0)
    finally:
        torch.use_deterministic_algorithms(False)


class OnMeta(Run):
    """Makes `meta` the default device from the start of training, so a tensor that names no device has no values."""

    def on_train_start(self, trainer, module):
        super().on_train_start(trainer, module)
        module.log = default_device("cpu")(module.log)  # Lightning's own tensors name none
        module.training_step = default_device("meta")(module.training_step)
        module.validation_step = default_device("meta")(module.validation_step)
        module.end_evaluation = default_device("meta")(module.end_evaluation)
        module.refresh_reference = default_device("meta")(module.refresh_reference)


@contextmanager
def default_device(name):
    with torch.device(name):
        yield


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"algorithm": PPO, "environment": Echo, "minibatches": 2},
        lambda: {"algorithm": PPO, "environment": Echo, "plain": True, "critic": tiny(seed=1)},
        lambda: {"environment": Echo, "lora": LoRA(rank=2), "spare_prompts": 1, "importance_cap": 2.0},
        lambda: {"plain": True, "mask_truncated": True, "sampling": Sampling(max_new_tokens=8, top_p=0.9, top_k=9)},
        lambda: {"policy": tiny("t5")},
    ],
    ids=["PPO tuned", "PPO plain", "GRPO tuned", "GRPO plain", "T5"],
)
def test_every_tensor_names_its_device(settings):
    def run(recorder):
        module = make_module(top_entropy_fraction=0.5, entropy_coef=0.01, val_samples=2, group_size=2, **settings())
        data = make_data(["ab", "c", "de f"], validate=True)
        return fit(module, data, RefreshReference(1), run=recorder, max_steps=1, val_check_interval=1)

    found = run(OnMeta())
    assert found.gradients[0]
    assert found.evaluations
    assert_same(found, run(Run()), tolerance=0)
