"""What a run was given that its config cannot hold. A resume without it would be another experiment."""

import collections
import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from rltrain.config.schema import Config
from rltrain.errors import UserError
from rltrain.persistence.policy_file import PolicyFile
from rltrain.policy.rule import names_a_rule
from rltrain.training.callbacks import Callback


def of(config: Config, callbacks: Sequence[Callback]) -> dict[str, Any]:
    names = [type(callback).__name__ for callback in callbacks if not callback.dispensable]
    opponent = config.eval.opponent
    return {"callbacks": names, "opponent": _digest(opponent) if opponent and Path(opponent).is_absolute() else None}


def check(now: Mapping[str, Any], then: Mapping[str, Any], dropped: Collection[str]) -> None:
    missing = collections.Counter(then.get("callbacks", ())) - collections.Counter(now["callbacks"])
    if missing and "callbacks" not in dropped:
        raise UserError(
            f"This run was given callbacks in Python: {', '.join(missing.elements())}. Pass them again, as "
            "rltrain.resume(run, callbacks=[...]), or go on without them: --drop-callbacks, or drop_callbacks=True."
        )
    if then.get("opponent") not in (None, now["opponent"]) and "opponent" not in dropped:
        raise UserError(
            "The policy that eval.opponent names has changed, so later evaluations would not compare with earlier "
            "ones. To go on with it all the same, give eval.opponent again."
        )


def _digest(path: str) -> str:
    if names_a_rule(path):  # the run's copies of its files show an edit
        return path.rpartition(":")[2]
    digest = hashlib.sha256()
    for weights in PolicyFile(path).weights.values():
        for tensor in filter(torch.is_tensor, weights.values()):
            digest.update(tensor.flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
