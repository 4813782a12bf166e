"""Replay of whole teams: the steps that agents took at one moment of a game come together."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from rltrain import Batch, Episodes, UserError, concatenated_ranges

from .links import NONE
from .prioritized import MaybePrioritizedConfig, PrioritizedBuffer

if TYPE_CHECKING:
    from rltrain import SingleAgentEpisode


class TeamBuffer(PrioritizedBuffer):
    """Each `team_size` rows of a batch are one team, in the order of `spec.agents`. Those who have left are padding.

    A step stores the ids of its team's steps, in the column `team`.
    """

    config_class = MaybePrioritizedConfig

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._seats = {agent: seat for seat, agent in enumerate(self.spec.agents)}
        self.team_size = len(self._seats)
        if self.batch_size < self.team_size:
            steps = self.team_size * (self.spec.seq_len or 1)
            raise UserError(f"A team of {self.team_size} does not fit in a batch. Pass algorithm.batch_size={steps}.")

    def add(self, episodes: Episodes | SingleAgentEpisode) -> None:
        """A game's chunks must come together, and cover the same env steps."""
        episodes = episodes if isinstance(episodes, Episodes) else Episodes.from_episodes([episodes])
        if episodes.steps > self.capacity:
            raise UserError(f"Teams must be stored whole. Pass buffer.capacity={episodes.steps} or more.")
        rows, lengths = episodes.step_rows, episodes.lengths
        times = concatenated_ranges(episodes.t_started, lengths)
        if "env_t" in episodes.columns and (episodes.columns["env_t"][rows + 1] != times + 1).any():
            raise UserError(
                "A team's agents must all act at every step, from the start of the game until each one's end. Here "
                "they take turns, sit out or join late. Use the game's parallel API, or algorithm=dqn."
            )
        agents = [None] * len(episodes) if episodes.agents is None else episodes.agents
        seats = np.repeat(np.array([self._seats[agent] for agent in agents], np.int64), lengths)
        games = np.repeat(np.unique(episodes.ids, return_inverse=True)[1], lengths)
        moments = np.unique(games * (times.max(initial=0) + 1) + times, return_inverse=True)[1]
        super().add(self._with_teams(episodes, moments, seats))

    def refill(self, episodes: Episodes) -> None:
        rows = episodes.step_rows
        moments = np.unique(episodes.columns["order"][rows], return_inverse=True)[1]
        super().refill(self._with_teams(episodes, moments, episodes.columns["team"][rows]))

    def _with_teams(self, episodes: Episodes, moments: np.ndarray, seats: np.ndarray) -> Episodes:
        rows = episodes.step_rows
        teams, column = (np.full((count, self.team_size), NONE) for count in (len(rows), episodes.offsets[-1]))
        teams[moments, seats] = self._ring.added + np.arange(len(rows))
        column[rows] = teams[moments]
        return dataclasses.replace(episodes, columns=episodes.columns | {"team": column})

    def _describe(self, columns: dict[str, Any], ids: np.ndarray) -> None:
        """A team's steps get one `order`, which keeps them together, and `team` becomes each one's seat."""
        super()._describe(columns, ids)
        teams, held, oldest = columns["team"], ids >= 0, self._ring.oldest
        whole = held & ((teams == NONE) | (teams >= oldest)).all(1)
        order_of = np.zeros(len(self), np.int64)
        order_of[ids[held] - oldest] = columns["order"][held]
        columns["order"] = np.where(whole, order_of[np.where(whole, teams.max(1) - oldest, 0)], -1)
        columns["team"] = (teams == ids[:, None]).argmax(1)

    def _sample(self) -> Batch:
        ids, weights = self._draw(self.batch_size // self.team_size)
        teams = self._read("team", self._ring.slots(ids))
        if (broken := ((teams != NONE) & (teams < self._ring.oldest)).any(1)).any():  # partly overwritten
            ids[broken] = self._ring.added - 1
            teams = self._read("team", self._ring.slots(ids))
        batch = self._batch(np.where(teams == NONE, ids[:, None], teams).ravel(), weights.repeat(self.team_size))
        playing = torch.from_numpy((teams != NONE).ravel().astype(np.float32))
        batch["mask"] = batch["mask"] * playing.unsqueeze(1) if "mask" in batch else playing
        del batch["team"]
        return batch
