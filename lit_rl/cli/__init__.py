"""The command line. Each command imports what it needs when it runs, so that `--help` doesn't wait for torch."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from lit_rl.cli.mistakes import describe
from lit_rl.cli.project import create_project
from lit_rl.errors import LitRLError, did_you_mean, printable
from lit_rl.paths import local_path
from lit_rl.runs import store

__all__ = ["main"]

TRAINER_COMMANDS = {
    "fit": "Train a model.",
    "validate": "Score a checkpoint or a plain model on the validation data.",
    "test": "Score a checkpoint or a plain model on the test data.",
    "predict": "Write a checkpoint's or a plain model's episodes as JSON Lines.",
}
OTHER_COMMANDS = {
    "init": "Start a project: configs, sample data and a reward function to edit.",
    "export": "Write a checkpoint as a Hugging Face folder.",
    "compare": "Say whether runs or validations differ by more than chance, or rank a folder of runs.",
    "report": "Write one HTML page about one or more runs.",
    "serve": "Start a vLLM server for a config's policy.",
    "doctor": "Check that this machine trains correctly, and a config's data, rewards and memory.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        _dispatch(list(sys.argv[1:] if argv is None else argv))
    except (LitRLError, OSError) as error:
        print(printable(describe(error)), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception:
        if sys.excepthook is sys.__excepthook__:
            sys.excepthook = _print_traceback
        raise
    return 0


def _print_traceback(*exception: Any) -> None:
    print(printable("".join(traceback.format_exception(*exception))), end="", file=sys.stderr)


def _dispatch(argv: list[str]) -> None:
    command, *arguments = argv or ["--help"]
    commands = [*TRAINER_COMMANDS, *OTHER_COMMANDS]
    if command not in commands and not command.startswith("-"):
        raise LitRLError(f"There is no command '{command}'.{did_you_mean(command, commands)} See `lit-rl --help`.")

    if command in TRAINER_COMMANDS:
        from lit_rl.cli.training import run

        run(command, TRAINER_COMMANDS[command], arguments)
    elif command == "doctor":
        options, settings = build_parser().parse_known_args(argv)
        from lit_rl.cli.doctor import examine

        examine(settings, options.memory_gb, options.reward_rows, options.task_only)
    elif command == "serve":
        ours = argv[: argv.index("--")] if "--" in argv else argv
        options, settings = build_parser().parse_known_args(ours)
        from lit_rl.cli.serve import serve

        serve(settings, options.host, options.port, argv[len(ours) + 1 :])
    else:
        options = build_parser().parse_args([command, *arguments])
        options.action(options)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lit-rl",
        description="Reinforcement learning for language models. To begin: lit-rl init my-run",
        epilog="`lit-rl COMMAND --help` lists a command's arguments.",
    )
    parser.add_argument("--version", action="version", version=f"lit-rl {version('lit-rl')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    commands = {
        name: subparsers.add_parser(name, help=text, description=text)
        for name, text in (TRAINER_COMMANDS | OTHER_COMMANDS).items()
    }

    init = commands["init"]
    init.add_argument("folder", metavar="DIR", help="Where to write the project. Nothing is overwritten.")
    init.set_defaults(action=lambda options: create_project(local_path(options.folder)))

    export = commands["export"]
    export.add_argument("checkpoint", metavar="CKPT", help="A checkpoint, or a run's folder.")
    export.add_argument("folder", metavar="DIR", help="Where to write the weights and the tokenizer.")
    export.add_argument("--ckpt_path", choices=["best", "last"], help="Which checkpoint, if CKPT is a run's folder.")
    export.add_argument("--adapter", action="store_true", help="Write LoRA as a peft adapter instead of merging it.")
    export.add_argument("--base", help="Where LoRA's frozen weights are now. Default: where the run got them.")
    export.add_argument("--trust_remote_code", action="store_true", help="Let the model run code of its own.")
    export.set_defaults(action=_export)

    compare = commands["compare"]
    compare.add_argument("paths", metavar="PATH", nargs="+", help="A run, or a file of `validate --output`.")
    compare.epilog = "Several are compared with the first, one run with its start, and the runs in a folder are ranked."
    compare.set_defaults(action=_compare)

    report = commands["report"]
    report.add_argument("runs", metavar="RUN", nargs="+", help="A run's folder. Several are overlaid.")
    report.add_argument("-o", "--output", metavar="FILE", help="Default: report.html in the first run.")
    report.set_defaults(action=_report)

    serve = commands["serve"]
    serve.usage = "%(prog)s -c CONFIG [--SETTING VALUE ...] [--host HOST] [--port PORT] [-- VLLM_FLAG ...]"
    serve.epilog = "Configs and settings are those of `fit`. What follows -- goes to `vllm serve`."
    serve.add_argument("--host", default="127.0.0.1", help="Whoever reaches it can replace the server's weights.")
    serve.add_argument("--port", type=int, help="Default: that of the config's sampler, or 8000.")

    doctor = commands["doctor"]
    doctor.usage = "%(prog)s [-c CONFIG ...] [--SETTING VALUE ...] [--memory_gb GB] [--reward_rows N] [--task_only]"
    doctor.epilog = "Configs and settings are those of `fit`. Their devices and precision are the ones checked."
    doctor.add_argument("--memory_gb", metavar="GB", type=float, help="Size for a card with this much memory.")
    doctor.add_argument(
        "--reward_rows", metavar="N", type=int, help="Try each reward on this many rows, three answers each. 0 is off."
    )
    doctor.add_argument("--task_only", action="store_true", help="Leave out the machine's trials, which take a while.")
    return parser


def _export(options: argparse.Namespace) -> None:
    from lit_rl.checkpoints import export
    from lit_rl.checkpoints.resuming import locate, of_run
    from lit_rl.cli.noise import quiet_libraries
    from lit_rl.models.publishing import ADAPTER

    with quiet_libraries():
        checkpoint = of_run(locate(options.checkpoint), options.ckpt_path)
        export(
            checkpoint, options.folder, options.adapter, base=options.base, trust_remote_code=options.trust_remote_code
        )
    print(printable(f"Wrote {options.folder}"))
    if (store.outline(options.folder) / ADAPTER).is_dir():
        adapter = printable(str(store.local(options.folder) / ADAPTER))
        print(f"To serve it in 16 bits, put {adapter} on its base. Rounding the merged weights loses small changes.")


def _compare(options: argparse.Namespace) -> None:
    from lit_rl.cli.compare import compare

    print(*compare(options.paths), sep="\n")


def _report(options: argparse.Namespace) -> None:
    from lit_rl.report import write_report

    print(printable(f"Wrote {write_report(options.runs, options.output)}"))
