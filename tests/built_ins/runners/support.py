import time
from pathlib import Path

import psutil

import rltrain

ENVS = Path(__file__).with_name("scaling_envs.py")
QUIET = ["compile=false", "logger=[]", "threads=1", "eval.episodes=0"]
# Four envs of five steps an iteration, which is one whole episode of each Counter.
SMALL = ["runner.num_envs=4", "runner.fragment_length=5", "algorithm.batch_size=20", "algorithm.epochs=1"]


def train(folder, *overrides, **arguments):
    return rltrain.train([*QUIET, f"hydra.run.dir={folder}", *overrides], **arguments)


class Watcher(rltrain.Callback):
    """Keeps all that is learned from, and calls `actions[i]` after iteration i."""

    def __init__(self, actions=None):
        super().__init__()
        self.actions, self.fragments, self.episodes = actions or {}, [], []

    def on_start(self, run):
        self.run = run
        for learner in run.learners.values():
            learner.process = lambda part, process=learner.process: (self.fragments.append(part), process(part))
        self.on_iteration_end(run)

    def on_episode_end(self, run, episode):
        self.episodes.append(episode)

    def on_iteration_end(self, run):
        self.actions.get(run.iterations, lambda run: None)(run)


def survivors(pids):
    """Those that are still there after a wait. It is counted in polls, which a suspended test does not use up."""

    def alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    for _ in range(300):
        if not any(map(alive, pids)):
            break
        time.sleep(0.1)
    return list(filter(alive, pids))
