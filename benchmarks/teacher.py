"""configs/distillation.yaml's student before and after, beside its teacher: `python -m benchmarks.teacher`.

Any other arguments go to `lit-rl`. A finished run is kept and not repeated.
"""

import argparse
from pathlib import Path

from benchmarks.results import print_table, remembered
from lit_rl.callbacks import Summary
from lit_rl.cli.training import parse

CONFIG = Path(__file__).parents[1] / "configs/distillation.yaml"
COLUMNS = {"Correct": "val/metrics/correct", "Cut off": "val/truncated", "Tokens": "val/completion_length"}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/teacher"))
    options, overrides = parser.parse_known_args(arguments)
    settings = ["-c", str(CONFIG), f"--trainer.default_root_dir={options.output / 'run'}", *overrides]

    def run(command, *more):
        cli = parse(command, "", [*settings, *more])
        cli.run()
        (summary,) = (callback for callback in cli.trainer.callbacks if isinstance(callback, Summary))
        return {"before": summary.before.get("metrics"), "after": summary.after["metrics"]}

    teacher = parse("validate", "", settings).config.model.init_args.losses[0].init_args.teacher
    own = remembered(options.output / "teacher.json", run, "validate", f"--model.policy={teacher}")
    student = remembered(options.output / "student.json", run, "fit", "--ckpt_path=last")
    rows = {"The teacher": own["after"], "The student, before": student["before"], "After": student["after"]}
    print_table(
        ["", *COLUMNS], [(name, *(f"{row[key]:.2f}" for key in COLUMNS.values())) for name, row in rows.items()]
    )


if __name__ == "__main__":
    main()
