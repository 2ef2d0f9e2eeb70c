"""Kill a run in mid-upload, resume it from the bucket on an empty disk, and compare it with the unbroken run.

    python -m benchmarks.bucket [ARGUMENTS OF `lit-rl fit`]

The bucket is moto's S3 server, on loopback and with made-up credentials. It needs the `slow` extra.
"""

import csv
import logging
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch
from moto.backends import get_backend
from moto.server import create_backend_app
from s3fs import S3FileSystem
from torch.utils._pytree import tree_leaves
from werkzeug.serving import make_server

from lit_rl.checkpoints import files, find_last_checkpoint

DEMO = ["-c", "configs/grpo.yaml", "--trainer.max_steps=3", "--trainer.limit_val_batches=0"]
DEMO += ["--model.lora.rank=64"]  # Its checkpoints go up in several parts, and yet moto can hold them.
EVERY_STEP = ["--trainer.callbacks+=lit_rl.callbacks.Checkpoints", "--trainer.callbacks.every_n_steps=1"]
KEY, SECRET = "made-up", "made-up-and-not-secret"


@contextmanager
def s3_server():
    """Yield a server with the bucket `runs`, which new processes use as their S3.

    Its `refuses(request)` sees each request first, and may return a status.
    """
    moto = create_backend_app("s3")
    s3 = SimpleNamespace(refuses=lambda request: None)

    def answer(request, start_response):
        if status := s3.refuses(request):
            start_response(status, [("Content-Length", "0")])
            return []
        return moto(request, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, answer, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    env = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "FSSPEC_S3_ENDPOINT_URL": endpoint}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "no_proxy": "127.0.0.1"}
    env |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    # Moto is silent while it joins an upload's parts, and fails if the client asks again meanwhile.
    env["FSSPEC_S3"] = '{"config_kwargs": {"read_timeout": 600}}'
    try:
        with patch.dict(os.environ, env):
            s3.files = S3FileSystem(endpoint_url=endpoint, use_listings_cache=False, skip_instance_cache=True)
            s3.files.mkdir("runs")
            yield s3
    finally:
        server.shutdown()
        get_backend("s3").reset()


def kill_in_upload(s3, kill):
    """Have the server call `kill` halfway through a request for the second checkpoint, and return a list for its key.

    Of a sharded checkpoint, the first shard has arrived by then.
    """
    keys, cut = [], []

    def refuses(request):
        key = request["PATH_INFO"]
        if request["REQUEST_METHOD"] != "PUT" or cut:
            return cut and "500 Gone"
        folder = key.rpartition("/")[0]
        is_checkpoint = key.endswith(".ckpt") or (folder.endswith(".ckpt") and any(folder in each for each in keys))
        if is_checkpoint and any(each.endswith(".link") for each in keys):
            cut.append(key)
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 2000) // 2)
            kill()
            return "500 Gone"
        keys.append(key)
        return None

    s3.refuses = refuses
    return cut


def differences(ours, theirs):
    """Return how many tensors and logged numbers a run has, and how many of them differ from another run's."""
    checkpoints = [files.read(find_last_checkpoint(run)) for run in (ours, theirs)]
    tensors = [
        [files.join(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor | files.Pieces)]
        for leaves in (tree_leaves([each["state_dict"], each["optimizer_states"]]) for each in checkpoints)
    ]
    cells = [_metrics(run) for run in (ours, theirs)]
    return {
        "tensors": (len(tensors[0]), sum(not torch.equal(*pair) for pair in zip(*tensors, strict=True))),
        "metrics": (len(cells[0]), len(cells[0].items() ^ cells[1].items())),
    }


def _metrics(run):
    with Path(run, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    timings = "time/", "perf/"
    return {(row["step"], name): row[name] for row in rows for name in row if not name.startswith(timings)}


def main(arguments):
    with TemporaryDirectory() as scratch, s3_server() as s3:

        def fit(machine, root):
            command = [sys.executable, "-m", "lit_rl", "fit", *arguments, *EVERY_STEP, "--ckpt_path=last"]
            env = os.environ | {"LIT_RL_WORK_DIR": f"{scratch}/{machine}"}
            print(f"\n== The {machine} run, in {root}", flush=True)
            return subprocess.Popen([*command, f"--trainer.default_root_dir={root}"], env=env, start_new_session=True)

        statuses = [fit("unbroken", f"{scratch}/run").wait()]
        cut = kill_in_upload(s3, lambda: os.killpg(killed.pid, signal.SIGKILL))
        killed = fit("killed", "s3://runs/demo")
        statuses.append(killed.wait())
        s3.refuses = lambda request: None
        print(f"\nIt was killed in the upload of {cut}. The bucket has:", *s3.files.find("runs/demo"), sep="\n  ")
        statuses.append(fit("resumed", "s3://runs/demo").wait())
        s3.files.get("runs/demo", f"{scratch}/copy", recursive=True)
        found = differences(f"{scratch}/copy", f"{scratch}/run")
    for name, (count, unequal) in found.items():
        print(f"{unequal} of {count:,} {name} differ from the unbroken run's.")
    return int(statuses != [0, -signal.SIGKILL, 0] or any(unequal for _, unequal in found.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or DEMO))
