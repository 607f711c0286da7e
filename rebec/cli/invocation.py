"""Parses a command line, and refuses what its command would ignore. Nothing here imports JAX."""

import copy
import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from rebec.cli.flags import COMMANDS, NOTES, REFUSALS, define
from rebec.core import redaction

if TYPE_CHECKING:
    from rebec.resolving.target import Request

_OTHER_WORDS = {"resume": "train", "run": "train", "generate": "decode", "sample": "decode", "submit": "launch"}
# A later flag replaces an earlier one. But whoever repeats one of these expects a result for each.
_ONLY_ONE = ("prompt", "against")
_OF_SAMPLING = ("top_k", "top_p", "seed")


class UsageError(Exception):
    """The command line itself is wrong."""

    def __str__(self) -> str:
        return redaction.hide(super().__str__())


class Output(NamedTuple):
    """What a command gives back."""

    document: Any  # For --json.
    text: str  # For a person.
    status: int = 0


@dataclasses.dataclass(frozen=True)
class Invocation:
    command: str
    flags: flags.FlagValues
    settings: dict[str, str]  # From --fdl.NAME=VALUE.
    paths: list[str]  # The words after `report`.

    @property
    def given(self) -> list[str]:
        """The names of the flags on the command line."""
        return [name for name in self.flags if self.flags[name].present]

    @property
    def request(self) -> "Request":
        """What the command works on."""
        # These import JAX, which parsing must not wait for.
        from rebec.resolving.overrides import Overrides
        from rebec.resolving.target import Request

        return Request(
            experiment=self.flags.exp,
            job_log_dir=self.flags.job_log_dir,
            overrides=Overrides(self.settings, next(iter(self.flags.mesh), None)),
            step=self.flags.restore_checkpoint_step,
            cache_dir=self.flags.cache_dir,
            allow_config_change=self.flags.allow_config_change,
            trust_remote_code=self.flags.trust_remote_code,
        )

    def changed(self, settings: dict[str, str], **values: Any) -> "Invocation":
        """With these settings in place of its own, and other values for some flags."""
        other = dataclasses.replace(self, flags=copy.deepcopy(self.flags), settings=settings)
        for name, value in values.items():
            setattr(other.flags, name, value)
        return other

    def as_arguments(self, names: Iterable[str], more_settings: Mapping[str, str] | None = None) -> list[str]:
        """These flags and all settings, for another process."""
        values = {name: self.flags[name].value for name in names}
        words = [f"--{name}={each}" for name, x in values.items() for each in (x if isinstance(x, list) else [x])]
        return words + [f"--fdl.{name}={text}" for name, text in {**self.settings, **(more_settings or {})}.items()]


def parse(arguments: Sequence[str]) -> Invocation:
    values, settings, others = define(), {}, []
    for argument in arguments:
        name, has_value, value = argument.removeprefix("--fdl.").partition("=")
        if not argument.startswith("--fdl."):
            others.append(argument)
        elif has_value:
            settings[name] = value
        else:
            raise UsageError(f"{argument} needs a value, as in {argument}=VALUE.")
    redaction.learn(settings)
    try:
        _, *words = values(["rebec", *others])
    except flags.UnrecognizedFlagError as error:
        if error.flagname.isupper() or "." in error.flagname:  # A setting, with its prefix left out or mistyped.
            advice = " Did you mean --fdl." + re.sub(r"^f\w{1,3}\.", "", error.flagname) + "?"
        else:
            advice = _nearest(f"--{error.flagname}", [f"--{name}" for name in values])
        raise UsageError(f"There is no flag --{error.flagname}.{advice}") from None
    except flags.Error as error:
        raise UsageError(f"{str(error).removeprefix('flag ').rstrip('.')}. See rebec --help.") from None

    mode = values.mode and values.mode.removesuffix("_once")
    command, *paths = words or [mode or "train"]
    if command not in COMMANDS:
        advice = _nearest(_OTHER_WORDS.get(command, command), list(COMMANDS))
        advice = advice if command.islower() else f" Did you mean --exp={command}?"
        raise UsageError(f"There is no command {command}.{advice}")
    if (paths and command != "report") or mode not in (None, command):
        extra = paths[0] if paths else f"--mode={values.mode}"
        raise UsageError(f"{extra} is one argument too many. Write flags as --name=value, and quote globs and spaces.")
    for name in _ONLY_ONE:
        if values[name].present > 1:
            raise UsageError(f"{command} takes one --{name}, and was given {values[name].present}. Run it for each.")
    for name in _OF_SAMPLING:
        if values[name].present and command == "decode" and values.temperature == 0:
            raise UsageError(f"--{name} has no effect when the likeliest token is taken. Add --temperature=1.")
    if len(values.mesh) > 1 and command != "check":
        raise UsageError(f"{command} takes one --mesh, and was given {len(values.mesh)}.")
    invocation = Invocation(command, values, settings, paths)
    for name in invocation.given + ["fdl."] * bool(settings):
        _check_flag(command, name, values[name].value if name in values else None)
    if "deterministic" in invocation.given:  # As a setting, so that the run keeps it.
        settings["train.deterministic"] = str(values.deterministic)
    return invocation


def _check_flag(command: str, name: str, value: Any) -> None:
    if name in REFUSALS and value is not False:
        raise UsageError(f"Pax's --{name} is not supported: {REFUSALS[name]}.")
    if name not in (*COMMANDS[command].flags, "json", "mode", "fdl_config", *NOTES, *REFUSALS):
        takers = ", ".join(other for other in COMMANDS if name in COMMANDS[other].flags)
        raise UsageError(f"{command} does not take --{name}, which is for {takers}.")
    if value in ("", [""]) and name != "prompt":
        raise UsageError(f"--{name} needs a value.")


def _nearest(word: str, choices: Sequence[str]) -> str:
    matches = [choice for choice in choices if choice.startswith(word)] or difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {matches[0]}?" if matches else " See rebec --help."
