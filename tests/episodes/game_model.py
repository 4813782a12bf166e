"""Random games, and a slow model that works out any chunk of one from the full record."""

import random
from collections import defaultdict

from episodes.support import plain
from rltrain import MultiAgentEpisode

STYLES = ("simultaneous", "round_robin", "irregular", "joining_and_leaving")
NO_FLAGS, TERMINATED, TRUNCATED = (False, False), (True, False), (False, True)
OBSERVED, ACTED = ("obs", "infos"), ("actions", "rewards", "logp")


class Script:
    """The calls of a random game, and the record of what they mean. Rewards are quarters, so sums are exact."""

    def __init__(self, style, seed):
        self.style, self.random = style, random.Random(f"{style}{seed}")
        self.agents = [f"a{i}" for i in range(self.random.randint(2, 4))]
        self.turns = defaultdict(list)  # by agent: one dict for each observation, with the action that answered it
        self.payments = []  # time, agent, amount
        self.finished = {}
        self.flags = NO_FLAGS
        self.calls = []

        self.reset = self._observe(0, self._next_observers(0) or self.agents[:1])
        length = self.random.randint(1, 10)
        while len(self) < length and self.flags == NO_FLAGS:
            ending = self.random.choice([NO_FLAGS, TERMINATED, TRUNCATED]) if len(self) == length - 1 else NO_FLAGS
            self.calls.append(self._step(len(self), ending))

    def __len__(self):
        return len(self.calls)

    def play(self, stop=None):
        game = MultiAgentEpisode("game")
        game.add_env_reset(**self.reset)
        return self.play_on(game, stop)

    def play_on(self, game, stop=None):
        for call in self.calls[game.env_t : stop]:
            game.add_env_step(**call)
        return game

    def _next_observers(self, time):
        if self.style == "round_robin":
            return [self.agents[time % len(self.agents)]]
        chance = 1 if self.style == "simultaneous" or (self.style == "irregular" and time == 0) else 0.45
        return [agent for agent in self.agents if agent not in self.finished and self.random.random() < chance]

    def _observe(self, time, agents):
        observations = {agent: self.random.randrange(1000) for agent in agents}
        infos = {agent: {"at": f"{agent}@{time}"} for agent in agents if self.random.random() < 0.7}
        for agent in agents:
            if agent in self.turns or agent not in self.finished:
                self.turns[agent].append({"time": time, "obs": observations[agent], "infos": infos.get(agent, {})})
        return {"observations": observations, "infos": infos}

    def _step(self, time, ending):
        live = [agent for agent in self.agents if agent not in self.finished]
        acting = [agent for agent in live if agent in self.turns and self.turns[agent][-1]["time"] == time]
        for agent in acting:
            self.turns[agent][-1] |= {"actions": self.random.randrange(1000), "logp": -self.random.randrange(99) / 4}
        call = {
            "actions": {agent: self.turns[agent][-1]["actions"] for agent in acting},
            "extra_model_outputs": {agent: {"logp": self.turns[agent][-1]["logp"]} for agent in acting},
            "rewards": {agent: self.random.randint(-20, 20) / 4 for agent in live if self.random.random() < 0.7},
        }
        self.payments += [(time, agent, amount) for agent, amount in call["rewards"].items()]

        observers = self._next_observers(time + 1)
        leaving = [agent for agent in live if self.style == "joining_and_leaving" and self.random.random() < 0.12]
        own_flags = {agent: self.random.choice([TERMINATED, TRUNCATED]) for agent in leaving}
        ends = own_flags if ending == NO_FLAGS else dict.fromkeys(live, ending) | own_flags
        self.finished |= {agent: (time + 1, flags) for agent, flags in ends.items()}
        for agent, flags in ends.items():
            if agent in self.turns and agent not in observers:
                if flags == TRUNCATED:
                    observers.append(agent)
                else:
                    latest = self.turns[agent][-1]
                    self.turns[agent].append({"time": time + 1, "obs": latest["obs"], "infos": latest["infos"]})
        call |= self._observe(time + 1, observers)

        self.flags = ending
        if ending == NO_FLAGS and all(agent in self.finished for agent in self.turns):
            self.flags = TERMINATED if any(self.finished[agent][1][0] for agent in self.turns) else TRUNCATED
        for which, name in enumerate(("terminateds", "truncateds")):
            call[name] = {agent: flags[which] for agent, flags in own_flags.items()} | {"__all__": ending[which]}
        return call

    def paid(self, agent, start, stop):
        return sum(amount for time, payee, amount in self.payments if payee == agent and start <= time < stop)

    def flags_by(self, agent, time):
        finish, flags = self.finished.get(agent, (time, NO_FLAGS))
        return flags if finish <= time else NO_FLAGS

    def turns_by(self, agent, stop):
        """The agent's turns as they stood at env time `stop`."""
        turns = [dict(turn) for turn in self.turns[agent] if turn["time"] <= stop]
        for i, turn in enumerate(turns):
            if turn["time"] < stop and "actions" in turn:
                closes = turns[i + 1]["time"] if i + 1 < len(turns) else stop
                turn["rewards"] = self.paid(agent, turn["time"], closes)
            else:
                turn.pop("actions", None), turn.pop("logp", None)
        return turns

    def steps_closed_by(self, agent, time):
        return max(0, len(self.turns_by(agent, time)) - 1)

    def window_start(self, start, lookback):
        times = [start - lookback]
        for agent, turns in self.turns.items():
            if self.flags_by(agent, start) == NO_FLAGS:
                times.append(turns[max(0, self.steps_closed_by(agent, start) - lookback)]["time"])
        return max(0, min(times))

    def slots(self, name, start, stop, *, seen_at):
        """One dict by agent for each env time from `start` to `stop - 1`."""
        turns = [(agent, turn) for agent in self.turns for turn in self.turns_by(agent, seen_at) if name in turn]
        return [{agent: turn[name] for agent, turn in turns if turn["time"] == time} for time in range(start, stop)]

    def summary(self, start=0, stop=None, lookback=0):
        """What `game_summary` must give for this stretch."""
        stop = len(self) if stop is None else stop
        first = self.window_start(start, lookback)
        own = {
            agent: turns[self.steps_closed_by(agent, start) :]
            for agent in self.turns
            if (turns := self.turns_by(agent, stop)) and turns[-1]["time"] >= first
        }
        flags = {agent: self.flags_by(agent, stop) for agent in own}
        chunks = {
            agent: self._chunk(turns, self.steps_closed_by(agent, start), flags[agent]) for agent, turns in own.items()
        }
        flags["__all__"] = self.flags if stop == len(self) else NO_FLAGS
        closed = sum(chunk["return"] for chunk in chunks.values())
        hanging = sum(turns[-1].get("rewards", 0) for turns in own.values())
        joins = {agent: self.turns[agent][0]["time"] if agent in self.turns else stop for agent in self.agents}
        entry = sum(self.paid(agent, start, min(stop, joins[agent])) for agent in self.agents)
        stepped = {agent for agent, turns in own.items() if turns[-1]["time"] == stop}
        return plain(
            {
                "env_t": (start, stop, stop - start),
                "agents": set(own),
                "stepped": stepped,
                "to_act": {agent for agent in stepped if flags[agent] == NO_FLAGS},
                "terminateds": {agent: terminated for agent, (terminated, _) in flags.items()},
                "truncateds": {agent: truncated for agent, (_, truncated) in flags.items()},
                "agent_steps": sum(len(turns) - 1 for turns in own.values()),
                "returns": (closed, closed + hanging + entry),
                "chunks": chunks,
                "env_time": {
                    name: self.slots(name, start, stop + (name in OBSERVED), seen_at=stop) for name in OBSERVED + ACTED
                },
                "agent_time": {
                    name: {
                        agent: items
                        for agent, turns in own.items()
                        if (items := [turn[name] for turn in turns if name in turn])
                    }
                    for name in OBSERVED + ACTED
                },
            }
        )

    @staticmethod
    def _chunk(turns, t_started, flags):
        steps = turns[:-1]
        return {
            "t": (t_started, t_started + len(steps), len(steps)),
            "flags": flags,
            "return": sum(step["rewards"] for step in steps),
            **{name: [turn[name] for turn in turns] for name in OBSERVED},
            **{name: [step[name] for step in steps] for name in ACTED},
        }

    def partition(self):
        """Random consecutive stretches that cover the game, some of them empty."""
        cuts = sorted(self.random.choices(range(len(self) + 1), k=3))
        return list(zip([0, *cuts], [*cuts, len(self)], strict=True))

    def stretch(self):
        """A random start, stop and lookback."""
        return *sorted(self.random.choices(range(len(self) + 1), k=2)), self.random.randint(0, 3)
