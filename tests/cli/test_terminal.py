"""What reaches the terminal."""

import re
import sys
from pathlib import Path

import pytest

import lit_rl
from lit_rl.errors import LitRLError, LitRLWarning, warn
from lit_rl.runs.metrics import read_history


def test_a_log_has_a_plain_line_a_step_and_ends_with_before_and_after(cli):
    out = cli("fit").out
    history = read_history(Path("out"))
    assert "\r" not in out
    assert re.findall(r"^step (\d)/2  reward (\S+)", out, re.M) == [
        (str(step), f"{history[step]['train/reward']:.3f}") for step in (1, 2)
    ]
    before, after = (f"{history[step]['val/reward']:.3f}" for step in (0, 2))
    assert re.search(rf"^val/reward +{before} \[\S+, \S+\] +{after} \[", out, re.M)
    assert re.search(r"^> bed\n  step 0  reward .*\n  step 2  reward ", out, re.M)
    assert "lit-rl report out\n" in out
    assert "lit-rl export out/checkpoints/best.ckpt" in out


def test_a_steps_line_shows_forfeits_only_if_it_had_any(cli):
    out = cli("fit", "--model.environment", "project_code.Touchy", "--data.shuffle", "false").out
    assert re.findall(r"^step (\d)/2  reward \S+  (forfeited \S+)?", out, re.M) == [("1", "forfeited 50%"), ("2", "")]


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        (["--trainer.max_steps", 4, "--trainer.val_check_interval", 4], [0, 4]),  # an epoch has 3 steps
        (["--trainer.max_steps", 4], [0, 3, 4]),
        (["--trainer.max_steps", -1, "--trainer.max_epochs", 1, "--trainer.val_check_interval", 2], [0, 2, 3]),
        (["--trainer.max_steps", 1, "--trainer.num_sanity_val_steps", 0], [1]),
    ],
)
def test_the_last_step_is_validated_exactly_once(cli, arguments, steps):
    out = cli("fit", *arguments).out
    assert [int(step) for step in re.findall(r"validation at step (\d+)", out)] == steps
    assert [step for step, row in read_history(Path("out")).items() if "val/reward" in row] == steps


def test_a_terminal_gets_a_live_bar_while_sampling(cli, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = cli("fit").out
    assert re.search(r"\r[^\r\n]*step 2: 8/8 episodes, \d+ tokens sampled", out)
    assert re.search(r"\r[^\r\n]*validation batch 1/1", out)


def test_a_log_hears_of_long_sampling(cli):
    out = cli("validate", "--trainer.callbacks+", "Progress", "--trainer.callbacks.heartbeat", 0).out
    assert "validation batch 1/1: 3/3 episodes" in out


def test_text_cannot_control_the_terminal(cli):
    Path("val.jsonl").write_text('{"prompt": "a\\u001b[2J\\nb"}\n')
    out = cli("validate").out
    assert "\x1b" not in out
    assert r"> a\x1b[2J\nb" in out


def test_nor_can_an_error_or_a_warning(cli):
    Path("odd.jsonl").write_text('{"\\u001b[2J": "a"}\n')
    for arguments, spelled in [
        (["--data.train", "odd.jsonl"], [r"\x1b[2J"]),
        (["--model.rewards", "project_code.odd"], [r"warning: \x1b]0;w", r"OSError: \x1b[1m"]),
    ]:
        err = cli("fit", *arguments, status=1).err
        assert "\x1b" not in err
        assert all(text in err for text in spelled)


def test_nor_can_a_traceback(cli, capsys, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(RuntimeError) as raised:
        cli("fit", "--trainer.callbacks+", "project_code.Bug")
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert capsys.readouterr().err.endswith("RuntimeError: \\x1b[2J\n")


def test_nor_can_they_in_python():
    assert str(LitRLError("\x1b[2J")) == r"\x1b[2J"
    with pytest.warns(LitRLWarning, match=r"^\\x1b\[2J$"):
        warn("\x1b[2J")


def test_our_notes_are_shown_and_lightnings_are_not(cli):
    out = cli(
        "fit",
        "--data.val",
        "null",
        "--data.val_split",
        2,
        "--model.rewards",
        "project_code.once",
        "--trainer.num_sanity_val_steps",
        0,
        status=1,
    ).out
    assert out.count("2 of 6 prompts are held out") == out.count("Step 1 is saved") == 1
    assert "GPU available" not in out


def test_no_note_goes_through_lightnings_muted_logger():
    sources = Path(lit_rl.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "rank_zero_info(" in path.read_text(encoding="utf-8")] == []
