"""What falls due around the driver's iterations: schedules, callbacks, rows of metrics, checkpoints and the end."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rltrain.accelerate.peers import LearnerLost
from rltrain.protocols import Sample
from rltrain.support.console import command_line
from rltrain.support.seeding import global_state, set_global_state
from rltrain.training.assembly import Assembly
from rltrain.training.budget import HEAD_START, compile_after, compiles_meanwhile
from rltrain.training.callbacks import Callback, EpisodeResult
from rltrain.training.crew.leader import Leader
from rltrain.training.crew.resizing import resize
from rltrain.training.crew.shares import learners_in
from rltrain.training.diagnosis import diagnose
from rltrain.training.history import History
from rltrain.training.interrupts import INTERRUPTED
from rltrain.training.progress import Progress
from rltrain.training.reporter import Reporter
from rltrain.training.run import Run
from rltrain.training.saver import Saver


class Session:
    def __init__(
        self, parts: Assembly, directory: Path, provenance: Mapping[str, Any], saver: Saver, given: Mapping[str, Any]
    ) -> None:
        config, runner = parts.config, parts.runner
        self._leader = runner if isinstance(runner, Leader) else None
        self._parts, self._saver, self._goal = parts, saver, config.stop.episode_return
        self.progress = Progress(parts.budget, online=runner.steps_per_action > 0)
        self._reporter = Reporter(
            config, self.progress, parts.learners, list(parts.roster.modules), parts.logged, self._evaluate
        )
        self.run = Run(
            config=config,
            directory=directory,
            provenance=provenance,
            learners=parts.learners,
            roster=parts.roster,
            progress=self.progress,
            runner=runner,
            evaluator=parts.evaluator,
            logged=parts.logged,
            saver=saver,
        )
        self._history, self._given = History(), given
        self._unsettled = False
        """Set while an iteration is half done, from its sampling's end to its own, but not during an evaluation."""
        self._runner_state: dict[str, Any] = {}
        names = [type(callback).__name__ for callback in parts.callbacks]
        self._callbacks = {f"{name} {names[:i].count(name)}": parts.callbacks[i] for i, name in enumerate(names)}
        self._episode_callbacks = [c for c in parts.callbacks if type(c).on_episode_end is not Callback.on_episode_end]
        self._agents = list(runner.agents())
        modules = [learner.module for learner in parts.learners.values()]
        self._hyperparameters = [module.hyperparameters for module in modules]
        self._accelerator = modules[0].accelerator
        self._compile_after = compile_after(config, parts.budget, modules, runner.steps_per_action)
        if 0 < self._compile_after < math.inf and compiles_meanwhile(config, modules):
            self._accelerator.replayed = {}

    def open(self, state: dict[str, Any] | None, stack: contextlib.ExitStack) -> None:
        """Go back to a checkpoint, if there is one. Loggers are built after that, so they open on the true position."""
        for callback in self._parts.callbacks:
            callback.on_setup(self.run)
        if state:
            self._restore(state)
        self._shows_its_start = self._parts.config.init_from and self._parts.config.eval.every_steps and not state
        for part in self._parts.config.logger:
            logger = self._reporter.loggers[part.plugin.name] = part.build(self.run)
            stack.callback(logger.close)
            if state and part.plugin.name in state["loggers"]:
                logger.load_state_dict(state["loggers"][part.plugin.name])

    def start(self) -> None:
        for callback in self._parts.callbacks:
            callback.on_start(self.run)
        self.progress.start_clock()
        self._advance_schedules()
        if self._shows_its_start:
            self._reporter.write_row(evaluate=True)
        self._close_iteration()

    def end_sampling(self) -> None:
        self._unsettled = True
        self.progress.timers["sample_seconds"] += self.progress.tick()

    def end_iteration(self, sample: Sample) -> None:
        progress = self.progress
        if self._leader:
            self._leader.settle()
            progress.stop(INTERRUPTED if self._leader.signal else None)
        progress.iterations += 1
        progress.env_steps += sample.env_steps
        progress.updates = 0
        for learner in self._parts.learners.values():
            learner.check_finite()
            progress.updates += learner.updates
        progress.tick()
        self._advance_schedules()
        for policy, finished in sample.finished.items():
            self._end_episodes(policy, finished)
        for callback in self._parts.callbacks:
            callback.on_iteration_end(self.run)
        self._close_iteration()

    def save(self) -> None:
        self._saver.save(self.progress, self._state)

    @contextlib.contextmanager
    def saved_if_an_env_fails(self) -> Iterator[None]:
        """Sampling and evaluating leave the learners as the last iteration did."""
        try:
            yield
        except Exception as error:
            settled = not self._unsettled and not isinstance(error, LearnerLost)
            if settled and self._saver.saved_iteration < self.progress.iterations:
                logging.getLogger("rltrain").warning("Saving after an error: %r", error)
                with contextlib.suppress(Exception):  # the first error is the one to show
                    self._saver.save(self.progress, functools.partial(self._state, after_failure=True))
                    resume = command_line("resume", self.run.directory)
                    logging.getLogger("rltrain").warning("The last whole iteration is saved. Continue with: %s", resume)
            raise

    def finish(self) -> list[str]:
        """The last row of metrics. Returns what is wrong, if the run has not learned."""
        self._reporter.finish()
        findings = diagnose(self._parts, self.progress, self._history, self.run.directory)
        if findings:
            logging.getLogger("rltrain").warning("%s", "\n".join(findings))
        return findings

    def _advance_schedules(self) -> None:
        progress, spent = self.progress, self.progress.spent
        for hyperparameters in self._hyperparameters:
            hyperparameters.advance(progress=spent, steps=progress.steps)
        self._accelerator.compile = progress.updates >= self._compile_after
        if progress.updates >= HEAD_START * self._compile_after:
            self._accelerator.compile_ahead()
        self._accelerator.starting = not progress.updates
        self._accelerator.epoch += 1

    def _close_iteration(self) -> None:
        for learner in self._parts.learners.values():
            learner.module.modes.rest()
        self.progress.check_budget()
        if not self.progress.stop_reason:  # the last row is written by `finish`
            self._reporter.write_if_due()
            self._saver.save_if_due(self.progress, self._state)
        self._unsettled = False

    def _end_episodes(self, policy: str, finished: Mapping[str, np.ndarray]) -> None:
        self._reporter.add_episodes(policy, finished)
        if policy in self._parts.learners:
            self._history.add(self.progress.steps, finished["return"])
            window = self._reporter.episodes
            if self._goal is not None and window.total >= window.size:
                self._check_return(window.episodes()["return"].mean())
        for i in range(len(finished["return"]) if self._episode_callbacks else 0):
            values = {name: column[i].item() for name, column in finished.items() if not np.isnan(column[i])}
            env, agent, total, length, _ = map(values.pop, ("env", "agent", "return", "length", "id"))
            for callback in self._episode_callbacks:
                callback.on_episode_end(
                    self.run, EpisodeResult(policy, env, self._agents[agent], total, length, values)
                )

    def _check_return(self, mean: float) -> None:
        if self._goal is not None and mean >= self._goal:
            self.progress.stop("episode_return")

    def _evaluate(self) -> dict[str, float]:
        evaluator = self._parts.evaluator
        was, self._unsettled = self._unsettled, False
        results = (evaluator.evaluate() if evaluator else {}) | self._parts.runner.evaluate()
        if self._parts.estimator:
            results |= self._parts.estimator.estimate(*self._parts.roster.modules.values())
        self._unsettled = was
        for callback in self._parts.callbacks if results else ():
            callback.on_evaluation_end(self.run, results)
        if "eval_return_mean" in results:
            self._check_return(results["eval_return_mean"])
        self._saver.keep_if_best(results, self.progress.env_steps)
        return results

    def _state(self, *, after_failure: bool = False) -> dict[str, Any]:
        evaluation = None
        # Envs that have failed may not answer. Those of the last checkpoint then stand in.
        with contextlib.suppress(*[Exception] * after_failure):
            self._runner_state = self._parts.runner.state_dict()
            evaluation = self._parts.evaluator and self._parts.evaluator.state_dict()
        run = self._reporter.state_dict()
        run["counters"] |= self.progress.counters()
        run |= {
            "timers": self.progress.timers,
            "changes": self._accelerator.changes,
            "history": self._history.state_dict(),
            "runner": self._runner_state,
            "evaluation": evaluation,
            "given": self._given,
            "learners": {name: learner.state_dict() for name, learner in self._parts.learners.items()},
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
        }
        if self._leader:
            run["others"] = self._leader.others_state(after_failure=after_failure)
        loggers = {name: logger.state_dict() for name, logger in self._reporter.loggers.items()}
        return {"run": run, "loggers": loggers, "generators": global_state(self._accelerator.device)}

    def _restore(self, state: dict[str, Any]) -> None:
        run = state["run"]
        for name, module in self._parts.roster.modules.items():
            module.load_state_dict(state["policies"][name]["weights"])
        self.progress.restore(run["counters"], run["timers"])
        self._reporter.load_state_dict(run)
        self._history.load_state_dict(run["history"])
        resized = learners_in(state) != self._parts.config.learners
        if not resized:
            self._parts.runner.load_state_dict(run["runner"])
        if self._parts.evaluator and run["evaluation"]:
            self._parts.evaluator.load_state_dict(run["evaluation"])
        if resized:
            resize(self._parts, self._leader, run)
        else:
            for name, learner in self._parts.learners.items():
                learner.load_state_dict(run["learners"][name])
            if self._leader:
                self._leader.load_others(run["others"])
        for name, callback in self._callbacks.items():
            if name in run["callbacks"]:  # a resumed run may gain a callback
                callback.load_state_dict(run["callbacks"][name])
        self._accelerator.changes = run["changes"]
        set_global_state(state["generators"], self._accelerator.device)
