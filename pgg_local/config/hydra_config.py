"""What Hydra does with merged settings: its interpolations, its own `hydra.*` keys, and its launchers.

The files are not merged by Hydra, since a user's may be anywhere, in any Unicode encoding, and Hydra's YAML reader
would turn 12:00:00 into 43200.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra._internal.callbacks import Callbacks
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString, ValueType
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from pgg_local.config import overrides
from pgg_local.config.files import bundled
from pgg_local.config.overrides import LAUNCHER, Keys, Tree
from pgg_local.errors import RunError, UserError, first_line, suggest

log = logging.getLogger(__name__)

# The start of an interpolation: the backslashes before it, its name, and the colon that follows a resolver's name.
_OPENING = re.compile(r"(\\*)\$\{\s*([\w.-]*)(:?)")
# The keys that hold text for a prompt or a shell, in which nothing is interpolated.
_LITERAL_KEYS = re.compile(
    r"study|labels\..*|slurm\.(setup|extra)|"
    r"[\w.]+\.(display_name|chat_template|template_args\..*|time|\w*rule|rules\..*|thinking_(open|close)|answer_open)"
)


def escaped(settings: Any, key: str = "") -> Any:
    """A value or nested settings, escaped so that OmegaConf changes only what is meant as an interpolation."""
    return overrides.map_text(settings, lambda key, text: _OPENING.sub(lambda start: _escape(key, start), text), key)


def _escape(key: str, opening: re.Match[str]) -> str:
    backslashes, name, colon = opening.groups()
    setup_globals()  # Hydra's resolvers, such as `now`.
    is_known = OmegaConf.has_resolver(name) if colon else overrides.is_known(name) or name.startswith((".", "hydra."))
    if not is_known:
        if key == "out" or key in overrides.HYDRA_FOLDERS:
            log.warning("%s keeps ${%s} as typed, since there is no such key.", key, name)
    elif _LITERAL_KEYS.fullmatch(key) or (key.startswith("slurm.") and overrides.is_text(key)):
        log.warning("%s is text, so ${%s} stays as typed. Interpolation works in numbers and paths.", key, name)
    else:
        return opening[0]
    return f"{backslashes}\\{opening[0]}"


def varies_by_run(text: object) -> bool:
    """Whether escaped text refers to a setting, as `runs/${seed}` does and `${oc.env:SCRATCH}/runs` does not."""
    openings = _OPENING.findall(str(text))
    return any(len(backslashes) % 2 == 0 and (name == "hydra" or not colon) for backslashes, name, colon in openings)


def resolved(settings: DictConfig, key: str) -> Any:
    """The plain value of a key, with its interpolations resolved. Those of other keys need not resolve."""
    value = OmegaConf.select(settings, key, default="???")  # OmegaConf takes that text for a missing value.
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def as_yaml(plain: Any) -> str:
    """Plain settings as Hydra prints them."""
    if not isinstance(plain, dict | list):
        return f"{plain}\n"
    return OmegaConf.to_yaml(overrides.map_text(plain, lambda _, text: _literal(text)), resolve=True)


@contextmanager
def using_hydra() -> Iterator[None]:
    """Turn the errors of Hydra and OmegaConf into `UserError`s, and leave the caller's `HydraConfig` as it was."""
    outer = HydraConfig.instance().cfg
    try:
        yield
    except MissingConfigException as error:
        name = str(error.missing_cfg_file)
        raise UserError(f"there is no {name}. {suggest(Path(name).name, error.options or [])}") from None
    except (HydraException, OmegaConfBaseException, TypeError) as error:
        key = getattr(error, "full_key", "") or "a key"
        raise UserError(f"cannot work out {key}: {first_line(error.__cause__ or error)}. Check its value.") from None
    finally:
        HydraConfig.instance().cfg = outer


@cache
def _loader() -> ConfigLoader:
    """Hydra's loader over `conf/`. Hydra's global state is put back, since the caller may be a Hydra application."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(bundled("conf")), "pgg_local", version_base=None):
            return GlobalHydra.instance().config_loader()
    finally:
        GlobalHydra.instance().hydra = outer


def add_hydra_node(config: DictConfig, typed: Keys, chosen: dict[str, str], number: int, folder: Path | None) -> None:
    """Give the settings of a run all of Hydra's own keys. `chosen` has each group's option, and `folder` the user's."""
    given: Any = OmegaConf.to_container(config)
    lines = [f"{LAUNCHER}={element(chosen.get(LAUNCHER, 'basic'))}"]
    if folder and (folder / "hydra").is_dir():
        lines.append(f"hydra.searchpath={element([f'file://{folder}'])}")
    config.pop("hydra", None)
    try:
        config.hydra = _loader().load_configuration("config", lines, RunMode.RUN).hydra
    except (yaml.YAMLError, UnicodeDecodeError) as error:  # A launcher's file is the only kind that Hydra reads.
        cause = " ".join(str(error).split())
        raise UserError(
            f"Hydra cannot read a file in {folder}/hydra: {cause}. Save it as UTF-8, with no tabs."
        ) from None
    for key, value in overrides.dotted(given.get("hydra", {}), "hydra"):
        OmegaConf.update(config, key, value, force_add=True)
    config.hydra.runtime.choices.update({group_name(key): name for key, name in chosen.items()})
    config.hydra.job.num = number
    lines = [_override(key, value, chosen) for key, value in typed.items() if not key.startswith("hydra")]
    config.hydra.overrides.task = lines = [line for line in lines if line]
    style = config.hydra.job.config.override_dirname
    lines = [line for line in sorted(lines) if re.split("[=@]", line.lstrip("+~"))[0] not in style.exclude_keys]
    config.hydra.job.override_dirname = style.item_sep.join(lines).replace("=", style.kv_sep)
    HydraConfig.instance().set_config(config)  # What ${hydra:KEY} reads.


def group_name(key: str) -> str:
    return "model@opponent" if key == "opponent" else key


def _override(key: str, value: Any, chosen: dict[str, str]) -> str:
    """A typed key as it stands in `${hydra.job.override_dirname}`. A change here renames the folders that use that."""
    if key in overrides.GROUPS:
        return f"{group_name(key)}={element(chosen[key])}" if value else ""
    if re.fullmatch(r"~.*|(?!labels|game$)\w+|game\.(rounds|players|endowment|multiplier)", key):
        return f"{key}={element(value)}"
    if re.fullmatch(r"\w+(\.[A-Za-z_][\w-]*)*", key, re.ASCII) and overrides.key_parts(key) == key.split("."):
        return f"++{key}={element(value)}"
    return f"+key_{key.encode().hex()}={hashed_name('value', overrides.set_keys({}, {key: value}))}"


def hashed_name(name: str, content: Tree) -> str:
    """What Hydra's keys call a file of the user's own."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[-40:]}_{hashlib.sha256(ascii(content).encode()).hexdigest()[:12]}"


def element(value: Any) -> str:
    """A value in Hydra's grammar."""

    def quoted(_: str, text: str) -> str | QuotedString:
        if re.fullmatch(r"(?!(null|true|false|inf|nan)$)[a-z][\w.-]*", text, re.ASCII | re.IGNORECASE):
            return text
        # OmegaConf also parses the override itself, and takes no escaped quote inside an interpolation.
        return QuotedString(text, Quote.double if "'" in text else Quote.single)

    override = Override(OverrideType.CHANGE, "", ValueType.ELEMENT, overrides.map_text(value, quoted))
    return override.get_value_element_as_str()


@using_hydra()
def launcher_settings(job: DictConfig) -> Tree:
    """The resolved `hydra.launcher` block of a job."""
    HydraConfig.instance().set_config(job)
    return dict(resolved(job, "hydra.launcher"))


def launch(jobs: Sequence[DictConfig], folders: Sequence[Path], task: Callable[[int], None]) -> list[Exception | None]:
    """Call `task` with the number of each job, wherever the launcher runs it. Returns what each raised, if anything."""
    parent = os.path.commonpath([folder.parent for folder in folders])  # Where the launcher keeps its own logs.
    config = jobs[0]
    with read_write(config.hydra):
        config.hydra.sweep.dir = _literal(parent)
    runs = [[f"hydra.sweep.subdir={element(_literal(str(folder)))}"] for folder in folders]
    name = config.hydra.runtime.choices[LAUNCHER]
    log.info("The sweep goes to the %s launcher. Any logs of its own will be under %s.", name, parent)
    singletons = Singleton._instances
    try:
        with using_hydra():
            HydraConfig.instance().set_config(config)
            context = HydraContext(_loader(), Callbacks(config))
            launcher = Plugins.instance().instantiate_launcher(
                context, lambda _: task(HydraConfig.get().job.num), config
            )
        return [job._return_value for job in launcher.launch(runs, initial_job_idx=0)]
    except RuntimeError as error:
        raise RunError(f"the launcher failed: {str(error).strip()}") from error
    finally:
        # A job that runs in this process swaps in a copy of Hydra's state, whose config store our loader cannot see.
        Singleton._instances = singletons


def _literal(text: str) -> str:
    return _OPENING.sub(r"\1\\\g<0>", text)
