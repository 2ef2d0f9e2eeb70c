"""`lit-rl init`."""

import shlex
import shutil
from pathlib import Path

from lit_rl.errors import require

STARTER = Path(__file__).parent / "starter"
OWN_FILES = {
    "my_run.yaml": "a run on the two files below",
    "my_data.jsonl": "sample prompts: replace them with yours",
    "my_rewards.py": "the reward function to edit",
}
SHARED_FOLDERS = {
    "configs": "more runs, and presets to stack with a second -c",
    "callbacks": "callbacks to stack likewise",
}


def create_project(folder: Path) -> None:
    files = _project_files()
    existing = next((name for name in files if (folder / name).exists()), None)
    require(not existing, f"{folder} already holds {existing}, and init overwrites nothing. Name another folder.")

    for name, original in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, folder / name)

    print(f"Wrote {folder}:")
    for entry, purpose in (OWN_FILES | SHARED_FOLDERS).items():
        print(f"  {entry:<15}{purpose}")
    print(f"\nTo train:\n  cd {shlex.quote(str(folder))} && lit-rl fit -c my_run.yaml")


def _project_files() -> dict[Path, Path]:
    """Return the files to copy, by their paths in the project."""
    # A wheel carries the shared folders in the starter. A checkout has them at its root.
    home = STARTER if (STARTER / "configs").is_dir() else STARTER.parents[2]
    shared = [path for name in SHARED_FOLDERS for path in sorted((home / name).rglob("*")) if path.is_file()]
    return {Path(name): STARTER / name for name in OWN_FILES} | {path.relative_to(home): path for path in shared}
