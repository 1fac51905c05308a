"""Runs the present command line under torchrun, on this machine alone."""

import logging
import os
import signal
import sys
import tempfile

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

# After a signal the ranks finish their step and save. torchrun's own limit is 30 seconds.
SECONDS_TO_SAVE = 900


def launch(ranks: int) -> int:
    """Returns the exit status. The ranks report their own errors, so torchrun's are left out."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SECONDS_TO_SAVE))
    logging.disable(logging.ERROR)
    # torch's TCP store listens on every address, and asks for no key. One machine needs only files.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = ["--no-python", "--", sys.executable, "-P", "-m", "arc_train", *sys.argv[1:]]
    try:
        with tempfile.TemporaryDirectory(prefix="arc-train-") as private:
            os.environ["ARC_TRAIN_STORE"] = f"{private}/ranks"
            options = ["--rdzv-backend=c10d", f"--rdzv-endpoint={private}/launcher"]
            options += ["--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
            options += ["--nnodes=1", f"--nproc-per-node={ranks}"]
            run.run(run.get_args_parser().parse_args(options + command))
    except SignalException as interruption:
        return 128 + interruption.sigval
    except ChildFailedError as failure:
        statuses = {rank: each.exitcode for rank, each in failure.failures.items()}
        for rank, status in statuses.items():
            # torchrun itself ends the survivors with SIGTERM.
            if status < 0 and status != -signal.SIGTERM:
                print(f"error: rank {rank} died of {signal.Signals(-status).name}", file=sys.stderr)
                print("hint: check memory with `arc-train plan`, and resume", file=sys.stderr)
                return 1
        return 2 if 2 in statuses.values() else 1
    return 0
