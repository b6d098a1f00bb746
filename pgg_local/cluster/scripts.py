"""Fill in the scripts of `slurm/`. Only the set-up lines are shell: all else that a user typed stays text."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants

from pgg_local.cluster.resources import Node, seconds
from pgg_local.config.files import bundled
from pgg_local.config.schema import Slurm
from pgg_local.errors import UserError

#: Each sbatch option, with its value if it takes one.
Options = dict[str, str | None]

_PART = re.compile(r"^# >>>.*?^# <<<\n", re.MULTILINE | re.DOTALL)
_OPTION = re.compile(
    r"""\s*(--[a-z][a-z-]*|-[A-Za-z])(?:(?:=|\s+(?!-)|(?<=^-.))("[^"]*"|'[^']*'|\S.*?))?(?=\s+-|\s*$)"""
)
# Options are compared by their long forms, with each other and with sbatch's variables.
_LONG = {
    "-A": "--account",
    "-C": "--constraint",
    "-G": "--gpus",
    "-J": "--job-name",
    "-N": "--nodes",
    "-a": "--array",
    "-c": "--cpus-per-task",
    "-d": "--dependency",
    "-n": "--ntasks",
    "-o": "--output",
    "-p": "--partition",
    "-q": "--qos",
    "-t": "--time",
    "-w": "--nodelist",
    "-x": "--exclude",
}
_OURS = {
    "--array": "use shards and slurm.throttle",
    "--job-name": "the name is how a second submit finds the first",
    "--no-requeue": "use slurm.requeues=0",
    "--signal": "use slurm.warning_seconds",
    "--time": "use slurm.time",
    "--wrap": "use slurm.setup",
}
# Options that a user may give in place of one of ours, and that sbatch refuses or adds up beside it.
_INSTEAD = {
    "--gres": ("--gpus", "--gpus-per-node", "--gpus-per-task"),
    "--mem": ("--mem-per-cpu", "--mem-per-gpu"),
    "--cpus-per-task": ("--cpus-per-gpu",),
}
_FOR_GAMES_ONLY = re.compile(r"--(gres|gpu|mem|cpus|ntasks|nodes|nodelist|constraint|exclusive|depend|time|output)")
_KEY = re.compile(r"""\b(HF_TOKEN|HUGGING_FACE_HUB_TOKEN|VLLM_API_KEY)=["']?[\w-]""")


def _extra(slurm: Slurm) -> Options:
    options: Options = {}
    for entry in slurm.extra:
        rest = entry.strip()
        while rest:
            match = _OPTION.match(rest)
            if "\n" in rest or not match:
                raise UserError(f"slurm.extra holds {entry!r:.60}, which is not an sbatch option. Write --qos=long.")
            flag, value = _LONG.get(match[1], match[1]), match[2]
            if flag in _OURS:
                raise UserError(f"slurm.extra cannot set {flag}: {_OURS[flag]}.")
            options[flag] = re.sub(r"""^(['"])(.*)\1$""", r"\2", value) if value else None
            rest = rest[match.end() :].lstrip()
    return options


def _directive(flag: str, value: str | None) -> str:
    if value is None:
        return f"#SBATCH {flag}"
    if re.search(r"[\n\r\0]", value):
        raise UserError(f"sbatch cannot take a line break in {flag}={value!r:.80}. Remove it.")
    if not re.fullmatch(r"[\w%@+=:,./-]+", value, re.ASCII):
        # sbatch has its own quoting, and expands nothing.
        value = '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
    return f"#SBATCH {flag}{'=' if flag.startswith('--') else ' '}{value}"


def _log_pattern(folder: Path, name: str) -> str:
    if "\\" in str(folder):
        raise UserError(f"SLURM cannot write a log under {folder}, which holds a backslash. Choose another out=.")
    return f"{str(folder / 'logs').replace('%', '%%')}/{name}.log"


def _fill(template: str, components: Sequence[Options], slurm: Slurm, variables: Sequence[str]) -> str:
    key = _KEY.search("\n".join(slurm.setup + slurm.extra))
    if key:
        raise UserError(f"slurm.setup and slurm.extra are stored, so must hold no key. Export {key[1]} before submit.")
    directives = "\n#SBATCH hetjob\n".join(
        "\n".join(_directive(flag, value) for flag, value in options.items()) for options in components
    )
    # A job may not inherit these. It needs the weights, and the note that its run is the user's own.
    places = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "XDG_STATE_HOME": os.environ.get("XDG_STATE_HOME")}
    exports = [f"export {name}={shlex.quote(str(Path(path).absolute()))}" for name, path in places.items() if path]
    # The set-up is not indented, which would break a here-document.
    part = [directives, "", f"python={shlex.quote(sys.executable)}", *variables, "setup() {", *exports, *slurm.setup]
    text = (bundled("slurm") / template).read_text(encoding="utf-8")
    return _PART.sub(lambda _: "\n".join(part) + "\n}\n", text, count=1)


def _given(options: Options) -> Options:
    """Those of our own options that have a value."""
    return {flag: value for flag, value in options.items() if value}


def play(
    name: str,
    folder: Path,
    arguments: Sequence[str],
    slurm: Slurm,
    nodes: Sequence[Node],
    time: str,
    array: Sequence[int] = (),
    log: str = "play",
) -> str:
    """A job that runs `arguments`. Several nodes make a heterogeneous job, so that each gets only what it needs."""
    extra, components = _extra(slurm), []
    replaced = [flag for flag, others in _INSTEAD.items() if extra.keys() & others]
    for node in nodes:
        options: Options = {
            "--partition": slurm.partition,
            "--account": slurm.account,
            "--nodes": "1",
            "--ntasks": "1",
            "--gres": ":".join(filter(None, ["gpu", slurm.gpu_type, str(node.gpus)])) if node.gpus else None,
            "--cpus-per-task": str(node.cpus),
            "--mem": f"{node.memory_gb}G",
            "--time": time,
        }
        components.append(_given(options | dict.fromkeys(replaced)) | extra)
    # In a short job, an early warning would come before any game was played.
    warning = int(min(slurm.warning_seconds, max(seconds(time, "slurm.time") / 4, 1)))
    first: Options = {
        "--job-name": name,
        "--array": _ranges(array) + (f"%{slurm.throttle}" if slurm.throttle else "") if array else None,
        "--output": _log_pattern(folder, f"{log}-%A_%a" if array else f"{log}-%j"),
        "--signal": f"B:USR1@{warning}",
    }
    components[0] = _given(first) | components[0]
    variables = [f"requeues={slurm.requeues}", f'arguments=({shlex.join(arguments)} "$@")']
    return _fill("play.sbatch", components, slurm, variables)


def report(name: str, folder: Path, slurm: Slurm) -> str:
    seconds(slurm.report_time, "slurm.report_time")
    options: Options = {
        "--job-name": name,
        "--output": _log_pattern(folder, "report-%j"),
        "--partition": slurm.partition,
        "--account": slurm.account,
        "--mem": f"{slurm.report_memory_gb}G",
        "--time": slurm.report_time,
    }
    extra = {flag: value for flag, value in _extra(slurm).items() if not _FOR_GAMES_ONLY.match(flag)}
    options = _given(options) | extra | _given({"--partition": slurm.report_partition})
    return _fill("report.sbatch", [options], slurm, [f"arguments=({shlex.quote(os.fspath(folder))})"])


def _ranges(numbers: Sequence[int]) -> str:
    """0, 1, 2 and 5 as `0-2,5`."""
    present = set(numbers)
    starts = [number for number in numbers if number - 1 not in present]
    ends = [number for number in numbers if number + 1 not in present]
    return ",".join(str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
