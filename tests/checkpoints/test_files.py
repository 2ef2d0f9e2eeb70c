"""What a checkpoint holds, and what users are told when one can't be written or used."""

import resource
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedTokenizerBase

from lit_rl import PPO, LitRLError, LoRA
from tests.support.runs import SAVING, fit, make_module, tiny

FIRST = Path("checkpoints/step-000001.ckpt")


def saved_by(module):
    fit(module, max_steps=1, **SAVING)
    return torch.load(FIRST, weights_only=True)


def test_it_holds_what_trains_and_no_frozen_model():
    module = make_module(PPO, critic=tiny(seed=1))
    checkpoint = saved_by(module)
    assert {name.partition(".")[0] for name in checkpoint["state_dict"]} == {"policy", "critic", "value_head"}
    trainable = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    assert sum(weight.numel() for weight in checkpoint["state_dict"].values()) == trainable
    assert checkpoint["lit_rl"].keys() == {
        "format",
        "arguments",
        "experiment",
        "position",
        "began_with",
        "models",
        "policy_dtype",
        "files",
        "loading",
        "has_reference",
        "reference",
    }
    assert (checkpoint["lit_rl"]["format"], checkpoint["lit_rl"]["reference"]) == (2, {})


def test_with_lora_it_holds_only_the_adapter():
    names = saved_by(make_module(lora=LoRA(rank=3)))["state_dict"]
    assert names
    assert all(".lora_" in name for name in names)


def test_a_full_disk_keeps_the_last_good_checkpoint():
    saved_by(make_module())
    good, limits = FIRST.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) // 2, limits[1]))  # the kernel now fails a write halfway
    try:
        with pytest.raises(LitRLError, match=r"step-000002.*File too large.*Free some space"):
            fit(make_module(), max_steps=2, ckpt_path="last", **SAVING)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert {path.name: path.read_bytes() for path in FIRST.parent.iterdir()} == {FIRST.name: good, "last.ckpt": good}
    assert len(fit(make_module(), max_steps=2, ckpt_path="last", **SAVING).samples) == 1


@pytest.fixture
def full(monkeypatch):
    """Folders in which the tokenizer's file meets a full disk."""
    folders, save = [], PreTrainedTokenizerBase.save_pretrained

    def save_or_fail(tokenizer, folder, **options):
        if folder.parent.resolve() in folders:
            (folder / "tokenizer.json").symlink_to("/dev/full")
        return save(tokenizer, folder, **options)

    monkeypatch.setattr(PreTrainedTokenizerBase, "save_pretrained", save_or_fail)
    return folders


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_tmpdir_costs_no_checkpoint_and_an_error_names_each_folder(full):
    full += [Path(tempfile.gettempdir()).resolve(), Path.cwd()]
    assert "tokenizer.json" in saved_by(make_module())["lit_rl"]["files"]

    full.append(FIRST.parent.resolve())
    with pytest.raises(LitRLError, match=r"No space left.*Free some space") as raised:
        fit(make_module(), max_steps=2, ckpt_path="last", **SAVING)
    assert all(f"{folder} (" in str(raised.value) for folder in full)
    assert {path.name for path in FIRST.parent.iterdir()} == {FIRST.name, "last.ckpt"}


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_truncated_checkpoint_is_named(share):
    saved_by(make_module())
    FIRST.write_bytes(FIRST.read_bytes()[: int(share * FIRST.stat().st_size)])
    with pytest.raises(LitRLError, match=r"step-000001\.ckpt is truncated"):
        fit(make_module(), ckpt_path=FIRST)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda checkpoint: checkpoint["lit_rl"].update(format=3), "newer format 3.*Upgrade"),
        (lambda checkpoint: checkpoint.pop("lit_rl"), "not written by lit_rl"),
        (lambda checkpoint: checkpoint.pop("optimizer_states"), "holds only weights"),
    ],
)
def test_a_checkpoint_that_cant_resume_a_run_says_why(change, message):
    checkpoint = saved_by(make_module())
    change(checkpoint)
    torch.save(checkpoint, FIRST)
    with pytest.raises(LitRLError, match=message):
        fit(make_module(), ckpt_path=FIRST)


@pytest.mark.parametrize(
    "other",
    [
        lambda: make_module(policy=tiny("gpt2")),
        lambda: make_module(policy=tiny(intermediate_size=48)),
        lambda: make_module(policy=tiny(seed=1)),  # it would be the wrong KL reference
        lambda: make_module(lora=LoRA(rank=3)),
        lambda: make_module(PPO),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(other):
    saved_by(make_module())
    with pytest.raises(LitRLError, match="from another model"):
        fit(other(), ckpt_path=FIRST)
