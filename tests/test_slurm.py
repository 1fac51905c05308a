"""scripts/slurm.sbatch, with stand-ins for Slurm's commands that run each node's task here."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import sampling_server
from conftest import COMMAND, options
from records import read_lines

SCRIPT = Path(__file__).parents[1] / "scripts/slurm.sbatch"
SCONTROL = "#!/bin/sh\necho 127.0.0.1; echo 127.0.0.1\n"
SRUN = """#!/bin/sh
[ "$1" = --nodes=1 ] || exit 9
shift 2
echo "$(basename "$1") kills on a bad exit: ${SLURM_KILL_BAD_EXIT:-0}" >>srun.log
SLURM_PROCID=0 exec "$@"
"""


def test_rl_trains_on_one_node_with_the_servers_of_another(after_sft):
    folder = after_sft.folder
    for name, text in [("scontrol", SCONTROL), ("srun", SRUN)]:
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)

    with (
        socket.create_server(("127.0.0.1", 0)) as first_socket,
        socket.create_server(("127.0.0.1", 0)) as second_socket,
    ):
        ports = {
            "SERVER_PORT": str(first_socket.getsockname()[1]),
            "MASTER_PORT": str(second_socket.getsockname()[1]),
        }

    env = {"PATH": f"{folder}:{os.environ['PATH']}", "ARC_TRAIN_BIN": str(COMMAND.parent)}
    env |= {"SLURM_JOB_NODELIST": "two", "GPUS_PER_NODE": "1", **ports}

    servers = {"api": "vllm", "command": [sys.executable, sampling_server.__file__]}
    command = ["bash", SCRIPT, "rl", "run.toml", *options(servers=servers, rl={"steps": 1})]
    subprocess.run(command, cwd=folder, env=os.environ | env, check=True)

    assert read_lines(folder / "run/rl/metrics.jsonl")[0]["grad_norm"] > 0
    # A failed trainer must end the other trainers, but a failed server node must not end the rest.
    assert sorted((folder / "srun.log").read_text().splitlines()) == [
        "arc-train kills on a bad exit: 0",
        "bash kills on a bad exit: 1",
    ]

    server_pid = read_lines(folder / "starts.jsonl")[0]["pid"]
    assert not Path(f"/proc/{server_pid}").exists()
