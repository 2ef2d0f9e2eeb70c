from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from lit_rl import GRPO, PPO, LoRA
from lit_rl.cli import main
from tests.checkpoints.job import last_saved, run
from tests.support.runs import LAST, SAVING, TOKENIZER, fit, logits, make_module, tiny
from tests.support.tiny import CHATML, save_model
from tests.support.trained import policy_logits, train


def trained(algorithm=GRPO, policy=None, **settings):
    """The policy's logits after a step that is saved."""
    return policy_logits(train(policy, algorithm, **settings))


@pytest.mark.parametrize(("algorithm", "family"), [(GRPO, "llama"), (PPO, "gpt2"), (GRPO, "t5")])
def test_plain_transformers_loads_the_trained_policy(algorithm, family):
    expected = trained(algorithm, tiny(family))
    assert main(["export", LAST, "out"]) == 0
    auto = AutoModelForSeq2SeqLM if family == "t5" else AutoModelForCausalLM
    assert torch.equal(logits(auto.from_pretrained("out")), expected)
    assert not torch.allclose(logits(tiny(family)), expected, atol=1e-2)
    tokenizer = AutoTokenizer.from_pretrained("out")
    assert (tokenizer.chat_template, tokenizer.encode("bad cafe")) == (CHATML, TOKENIZER.encode("bad cafe"))


def test_a_mixed_precision_run_is_written_as_it_was_sampled():
    module = make_module(lr=1e-4)
    fit(module, max_steps=1, precision="bf16-mixed", **SAVING)
    module.save_pretrained("saved")
    assert main(["export", LAST, "exported"]) == 0
    rounded = {name: weight.bfloat16() for name, weight in module.networks.policy.model.state_dict().items()}
    for folder in ("saved", "exported"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), rounded, rtol=0, atol=0)


def test_lora_is_merged_or_written_alone():
    expected = trained(policy=save_model("base", tokenizer=TOKENIZER), lora=LoRA(rank=3))
    assert main(["export", LAST, "merged"]) == main(["export", LAST, "adapter", "--adapter"]) == 0
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("merged")), expected)
    torch.testing.assert_close(logits(AutoPeftModelForCausalLM.from_pretrained("adapter")), expected)
    assert not Path("adapter/model.safetensors").exists()


def test_a_merged_export_keeps_the_adapter_whose_change_survives_16_bits(capsys):
    base = tiny().bfloat16()
    base.save_pretrained("base")
    module = make_module(policy="base", lora=LoRA(rank=3), lr=2e-5)
    fit(module, max_steps=1, **SAVING)
    module.save_pretrained("saved")
    assert main(["export", LAST, "exported"]) == 0
    assert "put exported/adapter on its base" in capsys.readouterr().out

    def share_kept(served):
        """Of the trained change to the logits, by weights that were rounded to bf16."""
        change = (logits(served.bfloat16().float()) - start).flatten()
        return change @ wanted / (wanted @ wanted)

    start = logits(base.float())
    wanted = (logits(module.networks.policy.model) - start).flatten()
    for folder in ("saved", "exported"):
        adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), f"{folder}/adapter")
        assert share_kept(adapted) == pytest.approx(1, abs=0.01)
        assert share_kept(AutoModelForCausalLM.from_pretrained(folder)) < 0.5
        assert AutoTokenizer.from_pretrained(f"{folder}/adapter").chat_template == CHATML


def test_a_base_that_has_moved_is_named_again_and_checked(capsys):
    expected = trained(policy=save_model("base", tokenizer=TOKENIZER), lora=LoRA(rank=3))
    Path("base").rename("moved")
    assert main(["export", LAST, "out", "--base", save_model("other", tokenizer=TOKENIZER, seed=1)]) == 1
    assert "its frozen weights were different" in capsys.readouterr().err
    assert main(["export", LAST, "out", "--base", "moved"]) == 0
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained("out")), expected)


def test_nothing_is_overwritten_and_no_adapter_is_made_up(capsys):
    trained()
    assert main(["export", LAST, "checkpoints"]) == main(["export", LAST, "out", "--adapter"]) == 1
    errors = capsys.readouterr().err
    assert "overwrites nothing" in errors
    assert "has no LoRA adapter" in errors


@pytest.mark.slow
def test_a_sharded_checkpoint_is_exported_by_one_process():
    assert run(Path.cwd(), strategy="fsdp2", devices=2)[0] == 0
    assert len(list(Path(LAST).glob("shard-*.pt"))) == 2
    assert main(["export", LAST, "out"]) == 0
    exported = sorted(AutoModelForCausalLM.from_pretrained("out").state_dict().items())
    weights = torch.cat([weight.flatten() for _, weight in exported])
    assert torch.equal(weights, last_saved(".")[1][: len(weights)])  # the value head comes after the policy
