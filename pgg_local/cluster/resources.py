"""What a lineup needs of a cluster: which models share a node, and that node's GPUs, cores and memory."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pgg_local.config.schema import Model, Slurm
from pgg_local.engines import hardware
from pgg_local.errors import UserError

# For playing alone, with scripted or served models.
_PLAYER_GB = 4
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


class Node(NamedTuple):
    """What a job asks of one node."""

    gpus: int
    cpus: int
    memory_gb: int


def loaded(models: Sequence[Model]) -> list[Model]:
    """The models whose weights the job itself loads, each once."""
    return [model for model in hardware.distinct(models) if not model.url]


def _gpus(models: Sequence[Model]) -> int:
    named = {gpu for model in models if isinstance(model.gpus, list) for gpu in model.gpus}
    counted = sum(model.gpus for model in models if isinstance(model.gpus, int))
    return max(len(named) + counted, max(named, default=-1) + 1)


def by_node(models: Sequence[Model], slurm: Slurm) -> list[list[Model]]:
    """The loaded models of each node, in the order of their seats. The games are played on the first node.

    The largest model is placed first, each on the first node that has room for it.
    """
    own = loaded(models)
    for model in own:
        if _gpus([model]) > slurm.gpus_per_node:
            raise UserError(
                f"{model.id} needs {_gpus([model])} GPUs, and a node has {slurm.gpus_per_node}. "
                "Change slurm.gpus_per_node or the model's gpus, or serve it yourself and give its url."
            )
    if slurm.gpus is not None and all(model.gpu_count <= 1 for model in own):
        return [own]  # They share the GPUs that were asked for.
    groups: list[list[Model]] = [[]]
    for model in sorted(own, key=lambda model: -_gpus([model])):
        if (group := next((each for each in groups if _gpus([*each, model]) <= slurm.gpus_per_node), None)) is None:
            groups.append(group := [])
        group.append(model)
    return sorted((sorted(group, key=own.index) for group in groups), key=lambda group: [*map(own.index, group)])


def nodes(models: Sequence[Model], slurm: Slurm) -> list[Node]:
    groups, found = by_node(models, slurm), []
    if len(groups) > 1 and slurm.gpus is not None:
        raise UserError(f"slurm.gpus is for one node, and these models take {len(groups)}. Set each model's gpus.")
    for group in groups:
        gpus = _gpus(group) if slurm.gpus is None else slurm.gpus
        if large := next((model for model in group if model.gpu_count > max(gpus, not model.needs_gpu)), None):
            raise UserError(f"{large.id} needs {large.gpu_count} GPUs, and slurm.gpus is {gpus}. Change one of them.")
        if 0 < gpus < _gpus(group) and any(model.gpu_count > 1 for model in group):
            raise UserError(f"these models cannot share GPUs, so they need {_gpus(group)}. Leave out slurm.gpus.")
        # vLLM keeps a core busy for each GPU and one for its scheduler. A model on the CPU can use more.
        cpus = max(2 * gpus + 2, 4) if group else 2
        memory = sum(model.memory_gb for model in group) or _PLAYER_GB
        found.append(Node(gpus, slurm.cpus or cpus, slurm.memory_gb or memory))
    return found


def node_for_each(models: Sequence[Model], slurm: Slurm) -> Node:
    """A node on which `models` can be loaded one at a time."""
    return Node(*map(max, zip(*(nodes([model], slurm)[0] for model in models), strict=True)))


def seconds(time: str, key: str) -> float:
    """The length of a time limit in any of SLURM's forms."""
    if time.upper() in ("UNLIMITED", "INFINITE"):
        return float("inf")
    if not (found := _TIME.fullmatch(time)):
        raise UserError(f"{key}={time} is not a time limit. Write minutes, HH:MM:SS or D-HH:MM:SS.")
    days, *parts = found.groups()
    numbers = [int(part) for part in parts if part]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    total = int(days or 0) * 86_400 + sum(number * unit for number, unit in zip(numbers, units, strict=False))
    return total or float("inf")


def time_limit(models: Sequence[Model], slurm: Slurm) -> str:
    if slurm.time:
        seconds(slurm.time, "slurm.time")
        return slurm.time
    return max((model.time for model in models), key=lambda time: seconds(time, "model.time"))
