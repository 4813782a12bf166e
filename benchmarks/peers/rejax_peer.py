"""rejax, on CartPole rewritten in JAX: `rejax_peer.py WORKLOAD THREADS STEPS`."""

import json
import sys
import time

import jax
from rejax import PPO

WORKLOADS = {
    "ppo_small": {"num_envs": 8, "num_steps": 128, "num_minibatches": 4, "num_epochs": 4, "learning_rate": 3e-4},
    "ppo_wide": {"num_envs": 256, "num_steps": 64, "num_minibatches": 4, "num_epochs": 2, "learning_rate": 1e-3},
}


def main(workload: str, threads: str, steps: str) -> None:
    settings = WORKLOADS[workload]
    rollout = settings["num_envs"] * settings["num_steps"]
    total = int(steps) // rollout * rollout
    ppo = PPO.create(
        env="CartPole-v1",
        total_timesteps=total,
        eval_freq=total,
        skip_initial_evaluation=True,
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        **settings,
    )
    evaluate, key = ppo.eval_callback, jax.random.PRNGKey(0)
    train = jax.jit(ppo.replace(eval_callback=lambda *_: ()).train).lower(key).compile()
    start = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    rate = total / (time.perf_counter() - start)
    print(json.dumps({"rate": rate, "return": float(evaluate(ppo, state, key)[1].mean())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
