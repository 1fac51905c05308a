"""Runs the current command line again under torchrun, with several ranks on this one machine."""

import logging
import os
import signal
import sys
import tempfile

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

# After a signal the ranks finish their step and save. torchrun's own limit is 30 seconds.
SHUTDOWN_TIMEOUT_SECONDS = 900
BAD_INPUT_STATUS = 2


def launch(ranks: int) -> int:
    """Runs `ranks` processes to their end, and returns the exit status of the whole job."""
    _configure_environment(ranks)
    # The ranks report their own errors, so torchrun's reports would only repeat them.
    logging.disable(logging.ERROR)

    try:
        with tempfile.TemporaryDirectory(prefix="arc-train-") as store_folder:
            os.environ["ARC_TRAIN_STORE"] = f"{store_folder}/ranks"
            arguments = _torchrun_arguments(ranks, store_folder)
            torchrun.run(torchrun.get_args_parser().parse_args(arguments))
    except SignalException as interruption:
        return 128 + interruption.sigval
    except ChildFailedError as error:
        return _report_failure(error)
    return 0


def _configure_environment(ranks: int) -> None:
    threads_per_rank = max(1, len(os.sched_getaffinity(0)) // ranks)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads_per_rank))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SHUTDOWN_TIMEOUT_SECONDS))
    # torch's TCP store listens on every address without authentication. On one machine, a file
    # store is enough.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"


def _torchrun_arguments(ranks: int, store_folder: str) -> list[str]:
    options = [
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={store_folder}/launcher",
        "--rdzv-conf=store_type=file",
        "--local-addr=127.0.0.1",
        "--nnodes=1",
        f"--nproc-per-node={ranks}",
        "--no-python",
    ]
    return [*options, "--", sys.executable, "-P", "-m", "arc_train", *sys.argv[1:]]


def _report_failure(error: ChildFailedError) -> int:
    """Returns the job's exit status. Reports a rank that a signal killed before it could."""
    statuses = {rank: failure.exitcode for rank, failure in error.failures.items()}
    for rank, status in statuses.items():
        # A negative status is a signal. torchrun itself ends the surviving ranks with SIGTERM.
        if status < 0 and status != -signal.SIGTERM:
            print(f"error: rank {rank} died of {signal.Signals(-status).name}", file=sys.stderr)
            print("hint: check memory with `arc-train plan`, and resume", file=sys.stderr)
            return 1
    return BAD_INPUT_STATUS if BAD_INPUT_STATUS in statuses.values() else 1
