"""d3rlpy's FQE of exported policies, on one thread: `d3rlpy_fqe_peer.py DATASET.npz GAMMA POLICY.pt2...`."""

import json
import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

UPDATES = 8000
# Its defaults, a rate of 1e-4 and a backup every 100 updates, need several times as many.
SETTINGS = {"learning_rate": 1e-3, "target_update_interval": 25, "batch_size": 100}


def main(path: str, gamma: str, *programs: str) -> None:
    torch.set_num_threads(1)
    d3rlpy.seed(0)
    data = dict(np.load(path))
    parts = [column for name, column in data.items() if name.startswith("observations")]
    obs, ends = np.hstack(parts), data["terminals"] | data["timeouts"]
    obs, unit = np.float32((obs - obs.mean(0)) / obs.std(0)), np.abs(data["rewards"]).mean() / (1 - float(gamma)) / 10
    discrete, firsts = data["actions"].dtype.kind == "i", np.roll(ends, 1)
    logged = data["actions"]

    def scaled(actions: np.ndarray) -> np.ndarray:
        return actions if discrete else np.float32((actions - logged.min(0)) / np.ptp(logged, axis=0) * 2 - 1)

    results = []
    for program in programs:
        notes = {"rltrain.json": ""}
        policy = torch.export.load(program, extra_files=notes).module()
        names = [
            name.replace("obs", "observations", 1).replace(".", "/") for name in json.loads(*notes.values())["inputs"]
        ]
        start = time.process_time()
        chosen = scaled(policy(*(torch.from_numpy(data[name]) for name in names))[0].numpy())
        # The policy's action rides along in the observation, which spares d3rlpy a call of the policy at each update.
        carried, width = np.hstack([obs, np.float32(chosen).reshape(len(obs), -1)]), obs.shape[1]
        kind = d3rlpy.ActionSpace.DISCRETE if discrete else d3rlpy.ActionSpace.CONTINUOUS
        columns = (
            scaled(logged),
            np.float32(data["rewards"] / unit),
            data["terminals"],
            data["timeouts"] & ~data["terminals"],
        )
        dataset = d3rlpy.dataset.MDPDataset(carried, *columns, action_space=kind)

        def act(x: torch.Tensor, width: int = width) -> torch.Tensor:
            return x[:, width].long() if discrete else x[:, width:]

        encoder = d3rlpy.models.VectorEncoderFactory([128, 128], use_layer_norm=True)
        config = d3rlpy.ope.FQEConfig(gamma=float(gamma), encoder_factory=encoder, **SETTINGS)
        algo = SimpleNamespace(impl=SimpleNamespace(predict_best_action=act))
        fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(algo=algo, config=config, device="cpu:0")
        quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
        fqe.fit(dataset, n_steps=UPDATES, n_steps_per_epoch=UPDATES, **quiet)
        value = unit * fqe.predict_value(carried[firsts], chosen[firsts]).mean()
        results.append({"estimated_value": float(value), "seconds": time.process_time() - start})
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
