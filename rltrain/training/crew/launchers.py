"""Joins the learners that torchrun or Slurm's srun has started."""

import contextlib
import functools
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from rltrain.accelerate.peers import JOINING, LOOPBACK, Peers
from rltrain.errors import UserError
from rltrain.training.crew.hosts import host_store


@contextlib.contextmanager
def launched(learners: int) -> Iterator[Peers | None]:
    """`None` where no launcher has started several processes, or where each of those is a run of its own."""
    variables = os.environ
    by_torchrun = variables.get("WORLD_SIZE", "1") != "1" and "RANK" in variables
    # A batch script has SLURM_NTASKS too, and is one process.
    started = variables["WORLD_SIZE"] if by_torchrun else variables.get("SLURM_STEP_NUM_TASKS", "1")
    if learners == 1 or started == "1":
        yield None
        return
    size, launcher = int(started), "torchrun" if by_torchrun else "srun"
    if size != learners:
        raise UserError(f"{launcher} has started {size} processes, and learners={learners}. Pass learners={size}.")
    rank, place = ("RANK", "LOCAL_RANK") if by_torchrun else ("SLURM_PROCID", "SLURM_LOCALID")
    peers = Peers(int(variables[rank]), size, int(variables.get(place, 0)))
    alone = variables.get("LOCAL_WORLD_SIZE") == str(size) or variables.get("SLURM_STEP_NUM_NODES") == "1"
    if not peers.rank:
        logging.getLogger("rltrain").info("Joining the %d learners that %s has started.", size, launcher)
    with contextlib.closing(peers):
        peers.connect(_store(peers.rank, alone), LOOPBACK if alone else None)
        try:
            yield peers
        except Exception as error:
            peers.fail(error)
            raise


def _store(rank: int, one_machine: bool) -> Any:
    variables = os.environ
    hosted = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"  # by torchrun
    host = LOOPBACK if one_machine and not hosted else variables.get("MASTER_ADDR")
    host = host or first_node(variables["SLURM_STEP_NODELIST"])
    store = _tcp_store(host, int(variables.get("MASTER_PORT") or _port_of_step()), serves=not (rank or hosted))
    # A script may make several runs, and torchrun may start them all again.
    attempt = variables.get("TORCHELASTIC_RESTART_COUNT", "0")
    return dist.PrefixStore(f"{attempt} {store.add(f'rltrain runs {attempt} {rank}', 1)}", store)


@functools.cache
def _tcp_store(host: str, port: int, *, serves: bool) -> Any:
    """It outlasts a run, since another process may begin the next before this one has ended the last."""
    if not serves:
        return dist.TCPStore(host, port, timeout=JOINING)
    try:
        return host_store(host, port, everywhere=host != LOOPBACK)  # a node's own name may mean loopback to itself
    except OSError as error:
        raise UserError(f"The learners cannot meet at {host}:{port} ({error}). Set MASTER_PORT.") from None


def first_node(nodes: str) -> str:
    """Of a list such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _port_of_step() -> int:
    """Below the ports that the system hands out."""
    return 20_000 + (int(os.environ["SLURM_JOB_ID"]) * 31 + int(os.environ["SLURM_STEP_ID"])) % 10_000
