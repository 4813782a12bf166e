"""d3rlpy: `d3rlpy_peer.py cql THREADS UPDATES DATASET.npz`."""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch


def main(workload: str, threads: str, updates: str, path: str) -> None:
    assert workload == "cql"
    torch.set_num_threads(int(threads))
    d3rlpy.seed(0)
    with np.load(path) as arrays:
        columns = [arrays[name] for name in ("observations", "actions", "rewards", "terminals", "timeouts")]
    dataset = d3rlpy.dataset.MDPDataset(*columns, action_space=d3rlpy.ActionSpace.CONTINUOUS)
    encoder = d3rlpy.models.VectorEncoderFactory([256, 256])
    learner = d3rlpy.algos.CQLConfig(
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        batch_size=256,
        n_action_samples=10,
        alpha_learning_rate=0,  # no Lagrange multiplier, as in rltrain's preset: tuning it would cost d3rlpy time
        action_scaler=d3rlpy.preprocessing.MinMaxActionScaler(),
    ).create(device="cpu:0")
    times: list[float] = []
    learner.fit(
        dataset,
        n_steps=int(updates),
        n_steps_per_epoch=int(updates),
        logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
        show_progress=False,
        callback=lambda *_: times.append(time.perf_counter()),
    )
    steady = times[len(times) // 4 :]
    print(json.dumps({"rate": (len(steady) - 1) / (steady[-1] - steady[0]), "return": None}))


if __name__ == "__main__":
    main(*sys.argv[1:])
