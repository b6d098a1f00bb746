"""What a lineup needs of a cluster, and whether it has that: nodes, GPUs, cores, memory, time and software."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pgg_local.cluster import slurm as cluster
from pgg_local.config.schema import Config, Model, Slurm
from pgg_local.engines import hardware
from pgg_local.errors import UserError
from pgg_local.workflows.doctor import software
from pgg_local.workflows.doctor.diagnosis import Diagnosis, with_skips
from pgg_local.workflows.doctor.splitting import split
from pgg_local.workflows.download import missing_weights

# For playing alone, with scripted or served models.
_PLAYER_GB = 4


class Node(NamedTuple):
    """What a job asks of one node."""

    gpus: int
    cpus: int
    memory_gb: int


def _gpus(models: Sequence[Model]) -> int:
    named = {gpu for model in models if isinstance(model.gpus, list) for gpu in model.gpus}
    counted = sum(model.gpus for model in models if isinstance(model.gpus, int))
    return max(len(named) + counted, max(named, default=-1) + 1)


def by_node(models: Sequence[Model], slurm: Slurm) -> list[list[Model]]:
    """The loaded models of each node, in the order of their seats. The games are played on the first node.

    The largest model is placed first, each on the first node that has room for it.
    """
    loaded = hardware.loaded(models)
    groups = [list[Model]()]
    # Where each fits one GPU, they share the GPUs that were asked for.
    share = slurm.gpus is not None and all(model.gpu_count <= 1 for model in loaded)
    for model in sorted(loaded, key=lambda model: -_gpus([model])):
        if _gpus([model]) > slurm.gpus_per_node:
            fix = "Change slurm.gpus_per_node or the model's gpus, or serve it yourself and give its url."
            raise UserError(f"{model.id} needs {_gpus([model])} GPUs, and a node has {slurm.gpus_per_node}. {fix}")
        with_room = [group for group in groups if share or _gpus([*group, model]) <= slurm.gpus_per_node]
        if with_room:
            with_room[0].append(model)
        else:
            groups.append([model])
    groups = [sorted(group, key=loaded.index) for group in groups]
    return sorted(groups, key=lambda group: [loaded.index(model) for model in group])


def nodes(models: Sequence[Model], slurm: Slurm) -> list[Node]:
    groups = by_node(models, slurm)
    if len(groups) > 1 and slurm.gpus is not None:
        raise UserError(f"slurm.gpus is for one node, and these models take {len(groups)}. Set each model's gpus.")
    return [_node(group, slurm) for group in groups]


def _node(models: Sequence[Model], slurm: Slurm) -> Node:
    """The node on which `models` are loaded together."""
    gpus = _gpus(models) if slurm.gpus is None else slurm.gpus
    for model in models:
        if model.gpu_count > gpus and (model.gpu_count > 1 or model.needs_gpu):
            raise UserError(f"{model.id} needs {model.gpu_count} GPUs, and slurm.gpus is {gpus}. Change one of them.")
    if gpus < _gpus(models) and any(model.gpu_count > 1 for model in models):
        raise UserError(f"these models cannot share GPUs, so they need {_gpus(models)}. Leave out slurm.gpus.")
    # vLLM keeps a core busy for each GPU and one for its scheduler. A model on the CPU can use more.
    cpus = max(2 * gpus + 2, 4) if models else 2
    memory = sum(model.memory_gb for model in models) or _PLAYER_GB
    return Node(gpus, slurm.cpus or cpus, slurm.memory_gb or memory)


def node_for_each(models: Sequence[Model], slurm: Slurm) -> Node:
    """A node on which `models` can be loaded one at a time."""
    return Node(*map(max, zip(*(nodes([model], slurm)[0] for model in models), strict=True)))


def require_servable(models: Sequence[Model]) -> None:
    """Refuse a lineup for which a job cannot start a vLLM server for every model."""
    cause = "on several nodes, or with engine=server, a job starts a vLLM server for every model"
    for model in models:
        if model.steers:
            hardware.require_steering(model, hardware.SERVER)
        if model.gguf:
            raise UserError(f"{cause}, and {model.id} is GGUF. Play it on one node, with another engine.")
        if model.url:
            fix = "Leave out the url, serve more of the models yourself, or play on one node with another engine."
            raise UserError(f"{cause}, and {model.id} has one already. {fix}")


def seconds(time: str, key: str) -> float:
    """The length of the time limit that the user gave as `key`."""
    length = hardware.limit_seconds(time)
    if not length:
        raise UserError(f"{key}={time} is not a time limit. Write minutes, HH:MM:SS or D-HH:MM:SS.")
    return length


def time_limit(models: Sequence[Model], slurm: Slurm) -> str:
    return slurm.time or max((model.time for model in models), key=lambda time: seconds(time, "model.time"))


def examine(
    seats: Sequence[Model], engine: str, slurm: Slurm, nodes: Sequence[Node], download: str
) -> Iterator[Diagnosis]:
    """What would stop a job after its wait in the queue. `download` is the command that fetches its models."""
    yield from missing_weights(seats, download, "a compute node cannot fetch them")
    models = hardware.loaded(seats)
    if not models:
        return
    for model in models:
        yield from split(model)
    on_gpu = any(node.gpus for node in nodes) and any(model.gpu_count and not model.gguf for model in models)
    on_cpu = "" if any(model.needs_gpu for model in models) else " To play on the CPU, add slurm.gpus=0."
    yield software.torch("this job asks for a GPU" if on_gpu else None, on_cpu)
    needs_vllm = engine in hardware.WITH_VLLM or len(nodes) > 1 or any(map(hardware.vllm_only_settings, models))
    if needs_vllm and not hardware.installed("vllm"):
        yield from (Diagnosis("vllm", "failed", f"{hardware.NO_VLLM}, since this job needs it."), software.glibc())
    if slurm.setup:  # Which may put llama.cpp or a compiler on the path.
        return
    if any(model.gguf for model in models):
        yield software.llama_server()
    if on_gpu and (needs_vllm or (engine == hardware.AUTO and hardware.installed("vllm"))):
        compiler = software.compiler()
        if compiler.status == "failed":  # The nodes may have one that this machine lacks.
            yield Diagnosis("compiler", "warning", f"{compiler.text} If the nodes are alike, the job will stop.")


def _partition(slurm: Slurm, nodes: Sequence[Node]) -> Diagnosis:
    """Whether the partition has such nodes. `submit` leaves that to sbatch, which knows the cluster's own rules."""
    name = f"partition {slurm.partition}" if slurm.partition else "the default partition"
    offers = cluster.offers(slurm.partition)
    if offers is None:
        return Diagnosis("slurm", "unknown", "sbatch is here, but sinfo gets no answer from the cluster")
    for node in nodes:
        if not any(offer.gpus >= node.gpus and offer.memory_gb >= node.memory_gb for offer in offers):
            text = f"sinfo shows no node in {name} with {node.gpus} GPUs and {node.memory_gb} GB."
            return Diagnosis("slurm", "warning", f"{text} Set slurm.partition, slurm.gpus_per_node or slurm.memory_gb.")
    return Diagnosis("slurm", "ok", f"{name} has nodes that are large enough")


def examine_cluster(config: Config, download: str) -> Iterator[Diagnosis]:
    """What `submit` would meet, for `doctor`. These are at most warnings, since this machine may still play."""
    if not cluster.installed():
        yield Diagnosis("slurm", "ok", "there is no sbatch here, which only submit needs")
        return
    try:
        needed = nodes(config.seats, config.slurm)
        yield _partition(config.slurm, needed)
        findings = with_skips(examine(config.seats, config.engine, config.slurm, needed, download))
        faults = [finding.text for finding in findings if finding.status == "failed"]
    except UserError as error:
        faults = [str(error)]
    yield from (Diagnosis("submit", "warning", fault) for fault in faults)
    if not faults:
        yield Diagnosis("submit", "ok", "this environment has what the job needs")
