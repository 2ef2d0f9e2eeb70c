"""Starting other processes, from one script to the ranks of a job, and making sure that they end."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def python(*arguments, env=None, timeout=None):
    """Run Python, with these variables added to the environment, and return the finished process. It must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, encoding="utf-8", timeout=timeout)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-5000:]
    return done


@contextmanager
def started(*arguments, env=None, log="log.txt"):
    """Start Python, which appends all that it prints to the log. Afterwards it and all that it started are gone."""
    command = [sys.executable, *map(str, arguments)]
    with Path(log).open("a") as file:
        options = {"env": os.environ | (env or {}), "stdout": file, "stderr": file, "start_new_session": True}
        process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        for child in _descendants(process):  # torchrun's workers have sessions of their own
            with suppress(psutil.NoSuchProcess):
                child.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _descendants(process):
    return psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []


def launch(*jobs, timeout=250):
    """Start each job, a pair of arguments and variables, at once. Return their statuses and all that they printed."""
    log = Path("launched.txt")
    log.write_text("")
    with ExitStack() as stack:
        processes = [stack.enter_context(started(*arguments, env=env, log=log)) for arguments, env in jobs]
        return [process.wait(timeout) for process in processes], log.read_text()


def by_lightning(arguments):
    """Return the jobs that run a command of ours on two ranks, as `by_torchrun` and `by_slurm` do."""
    return [([*arguments, "--trainer.devices=2"], _meeting_place())]


def by_torchrun(arguments):
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [([*torchrun, f"--node-rank={node}", *arguments, "--trainer.num_nodes=2"], {}) for node in range(2)]


def by_slurm(arguments, nodes=1):
    tasks = 2 // nodes
    arguments = [*arguments, f"--trainer.num_nodes={nodes}", f"--trainer.devices={tasks}"]
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "rl", "SLURM_NTASKS": "2", **_meeting_place()}
    job |= {"SLURM_NNODES": str(nodes), "SLURM_NTASKS_PER_NODE": str(tasks)}
    places = [{"PROCID": rank, "NODEID": rank // tasks, "LOCALID": rank % tasks} for rank in range(2)]
    return [(arguments, job | {f"SLURM_{name}": str(value) for name, value in place.items()}) for place in places]


def _meeting_place():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def assert_gone(*pids):
    """Wait for these processes to end. A zombie has ended: whether orphans are reaped is up to the machine's init."""
    deadline = time.monotonic() + 20
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            while psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"process {pid} is still running"
                time.sleep(0.01)
