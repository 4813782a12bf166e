"""Refuses values that cannot be learned from, by file and row."""

import numpy as np

from rltrain.datasets.columns import FLAGS, VECTORS
from rltrain.datasets.files import abridged
from rltrain.datasets.layout import Layout
from rltrain.datasets.table import Block, Table
from rltrain.trees import Tree, leaves, tree_map

_LARGEST = float(np.finfo(np.float32).max)


def shapes(tree: Tree) -> Tree:
    """The shape of one row."""
    return tree_map(lambda leaf: list(leaf.shape[1:]), tree)


class Checker:
    """Looks at one block."""

    def __init__(self, table: Table, layout: Layout, block: Block) -> None:
        self.table, self.places, self._layout, self._block = table, block.places, layout, block

    def rows(self) -> dict[str, Tree]:
        """The block's values by role."""
        layout = self._layout
        rows = layout.gather(self._block)
        for name in layout.names:
            for leaf in leaves(self._block.columns[name]):
                self._check_numbers(name, leaf)
        for role in (role for role in layout.roles if role in rows and role not in VECTORS):
            rows[role] = self._scalars(role, rows[role])
        if "terminated" in rows and "done" in rows:
            rows["terminated"] = self._final_terminations(rows["terminated"], rows["done"])
        if "start" in rows and rows.keys().isdisjoint(("terminated", "done")) and "episode" not in layout.roles:
            rows["restarted"] = np.zeros_like(rows["start"])  # filled once the rows that follow are known
        if "next_obs" in rows and shapes(rows["next_obs"]) != shapes(rows["obs"]):
            raise self.table.error(
                f"the observations have shape {shapes(rows['obs'])}, but the next ones {shapes(rows['next_obs'])}. "
                "Name matching columns in dataset.columns.obs and dataset.columns.next_obs.",
                self.places[0],
            )
        return rows

    def labels(self, role: str) -> list[np.ndarray]:
        return [self._scalars(role, self._block.columns[name]) for name in self._layout.roles.get(role, ())]

    def _final_terminations(self, terminated: np.ndarray, done: np.ndarray) -> np.ndarray:
        """In d3rlpy's layout only `episode_terminals` ends an episode. Elsewhere, `done` may mean a time limit."""
        ends = self.table.config.ends or ("done" if self._layout.roles["done"] == ["episode_terminals"] else None)
        if ends is None:
            problem = (
                f"but {self.columns('done')} is not set. If the episode ends here, pass dataset.ends=any. "
                "If it goes on, pass dataset.ends=done."
            )
            self.refuse(terminated & ~done, terminated, self.columns("terminated"), problem)
        return terminated & done if ends == "done" else terminated

    def refuse(self, bad: np.ndarray, values: np.ndarray, subject: str, problem: str) -> None:
        if bad.any():
            at = np.unravel_index(bad.argmax(), bad.shape)
            raise self.table.error(f"{subject} holds {values[at]}, {problem}", self.places[at[0]])

    def columns(self, role: str) -> str:
        return f"'{abridged(self._layout.roles[role], 8)}'"

    def _check_numbers(self, name: str, values: np.ndarray) -> None:
        if name in self._layout.labels and values.dtype.kind != "f":
            return
        if values.dtype.kind not in "biuf" or not values.size:
            raise self.table.error(f"'{name}' holds {values[0]!r:.80}, where numbers belong.", self.places[0])
        if values.dtype.kind == "f" and not -_LARGEST <= float(values.min()) <= float(values.max()) <= _LARGEST:
            bad = ~(np.abs(values, dtype=np.float64) <= _LARGEST)
            self.refuse(bad, values, f"'{name}'", "which is not a finite number. Correct it, or remove that episode.")

    def _scalars(self, role: str, values: Tree) -> np.ndarray:
        if not isinstance(values, np.ndarray) or values.size != len(self.places):
            problem = f"{self.columns(role)} must hold one value for each step, not {shapes(values)}."
            raise self.table.error(problem, self.places[0])
        values = values.ravel()
        if role in (*FLAGS, "start"):
            self.refuse((values != 0) & (values != 1), values, self.columns(role), "but a flag is 0 or 1.")
            return values.astype(bool)
        if role == "step":
            problem = "which is no step number. To take the rows in the file's order, pass dataset.columns.step=null."
            self.refuse(values != np.rint(values), values, self.columns(role), problem)
            return values.astype(np.int64)
        return values.astype(np.float64) if role == "rewards" and values.dtype.kind != "f" else values
