"""Real processes, and a real S3 server on loopback."""

import json
import os
import re
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.processes import free_port, started

pytestmark = pytest.mark.slow

FIT = ["-m", "lit_rl", "fit", "-c", "run.yaml", "--ckpt_path=last"]
IN_BUCKET = "--trainer.default_root_dir=s3://runs/a"


@pytest.fixture
def bucket():
    from benchmarks import bucket  # It needs moto and s3fs.

    return bucket


@pytest.fixture
def s3(bucket, project):
    with bucket.s3_server() as server:
        yield server


def test_a_run_that_is_killed_in_mid_upload_resumes_on_an_empty_disk(bucket, project, capfd):
    assert bucket.main(["-c", "run.yaml", "--trainer.max_steps=6", "--trainer.val_check_interval=2"]) == 0
    out = capfd.readouterr().out
    cut = int(re.search(r"upload of \['.*step-(\d+)", out)[1])
    assert 1 <= int(re.search(r"Resuming after step (\d+) from s3://runs/demo/checkpoints/", out)[1]) < cut


@pytest.mark.timeout(1200)
def test_so_does_a_sharded_one_on_two_nodes_that_share_no_disk(bucket, s3):
    arguments = [*FIT, "-c", str(Path(bucket.__file__).parents[1] / "configs/fsdp2.yaml"), *bucket.EVERY_STEP]
    arguments += ["--trainer.max_steps=4", "--trainer.limit_val_batches=0", "--trainer.accelerator=cpu"]
    arguments += ["--trainer.precision=32-true", "--trainer.num_nodes=2", "--trainer.devices=1"]
    nodes = []

    def fit(disk, *more):
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
        with ExitStack() as stack:
            for node in "01":
                env = meeting | {"NODE_RANK": node, "LIT_RL_WORK_DIR": f"{disk}-{node}"}
                nodes.append(stack.enter_context(started(*arguments, *more, env=env)))
            return [node.wait() for node in nodes[-2:]]

    assert fit("unbroken") == [0, 0], Path("log.txt").read_text()
    cut = bucket.kill_in_upload(s3, lambda: [node.kill() for node in nodes[::-1]])
    assert fit("killed", IN_BUCKET) == [-signal.SIGKILL] * 2, Path("log.txt").read_text()
    s3.refuses = lambda request: None
    (half,) = s3.files.find(str(Path(cut[0]).parent))
    assert not list(Path("killed-1").glob("**/shard-*"))

    assert fit("resumed", IN_BUCKET) == [0, 0], Path("log.txt").read_text()
    assert "Resuming after step" in Path("log.txt").read_text()
    s3.files.get("runs/a", "copy", recursive=True)
    assert [unequal for _, unequal in bucket.differences("copy", "out").values()] == [0, 0]
    assert not s3.files.exists(half)
    assert sum(name.endswith(".pt") for name in s3.files.find("runs/a")) == 2 * 3


def test_a_signal_waits_for_the_upload_and_a_store_that_fails_loses_nothing(s3):
    def fit(*more, waits=False):
        with started(*FIT, IN_BUCKET, *more, env={"AWS_MAX_ATTEMPTS": "1"}) as process:
            running.append(process)
            while waits and process.poll() is None and not Path("waiting").exists():
                time.sleep(0.1)
            if waits:
                process.terminate()
            return process.wait(), Path("log.txt").read_text()

    def signal_again(request):
        if request["REQUEST_METHOD"] == "PUT" and request["PATH_INFO"].endswith(".ckpt"):
            os.kill(running[-1].pid, signal.SIGTERM)
            time.sleep(2)

    running = []
    s3.refuses = lambda request: "403 Forbidden"
    status, log = fit()
    assert (status, log.count("\n")) == (1, 1)
    assert "Can't use s3://runs/a (PermissionError" in log

    s3.refuses = signal_again
    assert fit("--trainer.callbacks+=project_code.Wait", waits=True)[0] == 143
    (first,) = s3.files.glob("runs/a/checkpoints/step-*")

    s3.refuses = lambda request: "step-000003.ckpt" in request["PATH_INFO"] and "503 Service Unavailable"
    status, log = fit("--trainer.max_steps=3")
    assert status == 1
    assert Path(re.search(r"lies on this machine, in (\S+)\.", log)[1], "checkpoints/step-000003.ckpt").stat().st_size
    assert s3.files.glob("runs/a/checkpoints/step-*") == [first]

    # This time the signal comes in the last upload of a run that has finished.
    s3.refuses = lambda request: "step-000004" in request["PATH_INFO"] and signal_again(request)
    status, log = fit("--trainer.max_steps=4")
    assert (status, "Resuming after step 3" in log) == (0, True)
    assert s3.files.exists("runs/a/checkpoints/step-000004.ckpt")
    assert "made-up-and-not-secret" not in log


@pytest.mark.parametrize("mishap", [["error", 2, "start", 1], ["SIGTERM", 2, "sampling", 1]])
def test_two_ranks_upload_their_last_step_whichever_is_stopped(s3, mishap):
    job = {"devices": 2, "strategy": "ddp", "steps": 3}
    for settings, newest in ((job | {"mishap": mishap}, 2), (job, 3)):
        env = {"MASTER_PORT": str(free_port()), "LIT_RL_WORK_DIR": f"disk-{newest}"}
        with started("-m", "tests.checkpoints.job", "s3://runs/a", json.dumps(settings), env=env) as process:
            status = process.wait()
        found = s3.files.glob("runs/a/checkpoints/step-*")
        assert found[-1:] == [f"runs/a/checkpoints/step-{newest:06d}.ckpt"], Path("log.txt").read_text()
    assert status == 0
    assert Path("log.txt").read_text().count("step 1\n") == 2  # once for each rank
