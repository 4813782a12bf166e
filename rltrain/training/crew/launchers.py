"""Joins the learners that torchrun or Slurm's srun has started."""

import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rltrain.accelerate.peers import LOOPBACK, Peers
from rltrain.errors import UserError
from rltrain.training.crew.hosts import host_store

_PATIENCE = timedelta(minutes=10)


@contextlib.contextmanager
def launched(learners: int) -> Iterator[Peers | None]:
    """`None` where no launcher has started several processes, or where each of those is a run of its own."""
    variables = os.environ
    by_torchrun = int(variables.get("WORLD_SIZE", 1)) > 1 and "RANK" in variables
    # A batch script has SLURM_NTASKS too, and is one process.
    size = int(variables["WORLD_SIZE"] if by_torchrun else variables.get("SLURM_STEP_NUM_TASKS", 1))
    if learners == 1 or size == 1:
        yield None
        return
    if size != learners:
        launcher = "torchrun" if by_torchrun else "srun"
        raise UserError(f"{launcher} has started {size} processes, and learners={learners}. Pass learners={size}.")
    rank, place = ("RANK", "LOCAL_RANK") if by_torchrun else ("SLURM_PROCID", "SLURM_LOCALID")
    peers = Peers(int(variables[rank]), size, int(variables.get(place, 0)))
    alone = variables.get("LOCAL_WORLD_SIZE") == str(size) or variables.get("SLURM_STEP_NUM_NODES") == "1"
    with contextlib.closing(peers):
        peers.connect(_store(peers.rank, alone), LOOPBACK if alone else None)
        try:
            yield peers
        except Exception as error:
            peers.fail(error)
            raise


def _store(rank: int, one_machine: bool) -> Any:
    variables = os.environ
    if variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun hosts one
        store = dist.TCPStore(variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), timeout=_PATIENCE)
    else:
        port = int(variables.get("MASTER_PORT") or _port_of_step())
        host = LOOPBACK if one_machine else variables.get("MASTER_ADDR") or first_node(variables["SLURM_STEP_NODELIST"])
        try:
            store = dist.TCPStore(host, port, timeout=_PATIENCE) if rank else host_store(host, port)
        except OSError as error:
            raise UserError(f"The learners cannot meet at {host}:{port} ({error}). Set MASTER_PORT.") from None
    # It outlasts a run, of which a script may make several, and torchrun may start them all again.
    attempt = variables.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"{attempt} {store.add(f'rltrain runs {attempt} {rank}', 1)}", store)


def first_node(nodes: str) -> str:
    """Of a list such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _port_of_step() -> int:
    """Below the ports that the system hands out."""
    return 20_000 + (int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ["SLURM_STEP_ID"])) % 10_000
