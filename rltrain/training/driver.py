"""The training loop. On-policy, off-policy and offline training are all this one."""

from collections.abc import Mapping

from rltrain.protocols import Runner, Sample
from rltrain.training.learner import Learner
from rltrain.training.session import Session


def drive(runner: Runner, learners: Mapping[str, Learner], session: Session) -> None:
    while not session.progress.stop_reason:
        sample = runner.sample()
        session.end_sampling()
        learn(sample, learners)
        session.end_iteration(sample)
        runner.sync()


def learn(sample: Sample, learners: Mapping[str, Learner]) -> None:
    for policy, episodes in sample.episodes.items():
        learner = learners.get(policy)  # a frozen policy has none
        if learner is None:
            continue
        fresh_steps = episodes.steps
        if fresh_steps:
            learner.process(episodes)
        learner.store(episodes, logged=sample.pace == 0)
        for batch in learner.batches(fresh_steps if sample.pace is None else sample.pace):
            priorities = learner.update(batch)
            if priorities is not None:
                learner.buffer.update_priorities(index=batch["index"], priority=priorities)
        learner.observe(episodes)
