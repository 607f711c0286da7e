"""Parses a command line, and refuses what its command would ignore. Nothing here imports JAX."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from absl import flags

from rebec.cli.flags import COMMANDS, REFUSALS, SETTINGS, TAKEN_BY, define
from rebec.core import redaction

if TYPE_CHECKING:
    from rebec.resolving.target import Request

_OTHER_WORDS = {"resume": "train", "run": "train", "generate": "decode", "sample": "decode", "submit": "launch"}
# A later flag replaces an earlier one. But whoever repeats one of these expects a result for each.
_ONLY_ONE = ("prompt", "against", "mesh")
_OF_SAMPLING = ("top_k", "top_p", "seed")
_SETTING = re.compile(r"--?fdl\.(?P<name>[^=]*)(=(?P<value>.*))?", re.DOTALL)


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
        return [name for name in TAKEN_BY if name != SETTINGS and self.flags[name].present]

    @property
    def request(self) -> "Request":
        """What the command works on."""
        # These import JAX, which parsing must not wait for.
        from rebec.resolving.overrides import Overrides
        from rebec.resolving.target import Request

        return Request(
            experiment=self.flags.exp,
            job_log_dir=self.flags.job_log_dir,
            overrides=Overrides(self.settings, next(iter(self.flags.mesh), None), fiddlers=tuple(self.flags.fiddler)),
            step=self.flags.restore_checkpoint_step,
            cache_dir=self.flags.cache_dir,
            allow_config_change=self.flags.allow_config_change,
            trust_remote_code=self.flags.trust_remote_code,
            tfds_data_dir=self.flags.tfds_data_dir,
        )

    def arguments_without(self, *left_out: str) -> list[str]:
        """Returns the given flags for another process, without the settings and without those that are named."""
        arguments = []
        for name in self.given:
            if name not in left_out:
                value = self.flags[name].value
                arguments += [f"--{name}={each}" for each in (value if isinstance(value, list) else [value])]
        return arguments


def parse(arguments: Sequence[str]) -> Invocation:
    """Parses a command line. Flags may come before the command, and without a command it trains."""
    values = define()
    try:
        settings, others = _split_off_settings(values.read_flags_from_files(arguments))
        _, *words = values(["rebec", *others])
    except flags.UnrecognizedFlagError as error:
        raise UsageError(f"There is no flag --{error.flagname}.{_flag_advice(error.flagname)}") from None
    except (flags.Error, ValueError) as error:
        cause = str(error).removeprefix("flag ").removeprefix("ERROR:: ").rstrip(".")
        raise UsageError(f"{cause}. See rebec COMMAND --help.") from None

    command, paths = _command(words, values.mode)
    invocation = Invocation(command, values, settings, paths)
    for name in invocation.given:
        _check_flag(command, values[name])
    if settings:
        _check_is_taken(command, SETTINGS)
    if command != "sweep" and (of_sweep := sorted(settings.keys() & {"SWEEP", "SWEEP_TRIALS"})):
        raise UsageError(f"--fdl.{of_sweep[0]} has no effect on {command}. Run `rebec sweep`, or leave it out.")
    if "deterministic" in invocation.given:  # It becomes a setting, so that the run keeps it.
        settings["train.deterministic"] = str(values.deterministic)
    if values.temperature == 0 and (idle := [name for name in _OF_SAMPLING if name in invocation.given]):
        raise UsageError(f"--{idle[0]} has no effect when the likeliest token is taken. Add --temperature=1.")
    return invocation


def _split_off_settings(arguments: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Returns the settings, whose names absl cannot know beforehand, and the other arguments."""
    settings, others = {}, []
    for argument in arguments:
        if not (setting := _SETTING.fullmatch(argument)):
            others.append(argument)
        elif setting["value"] is None:
            raise UsageError(f"{argument} needs a value, as in {argument}=VALUE.")
        else:
            settings[setting["name"]] = setting["value"]
    redaction.learn(settings)
    return settings, others


def _command(words: Sequence[str], mode: str | None) -> tuple[str, list[str]]:
    """Returns the command that the words or Pax's --mode name, and the words after it."""
    of_mode = mode and mode.removesuffix("_once")
    command, *paths = words or [of_mode or "train"]
    if command not in COMMANDS:
        advice = _nearest(_OTHER_WORDS.get(command, command), list(COMMANDS))
        advice = advice if command.islower() else f" Did you mean --exp={command}?"
        raise UsageError(f"There is no command {command}.{advice}")
    if (paths and command != "report") or of_mode not in (None, command):
        extra = paths[0] if paths else f"--mode={mode}"
        raise UsageError(f"{extra} is one argument too many. Write flags as --name=value, and quote globs and spaces.")
    return command, paths


def _check_flag(command: str, flag: flags.Flag) -> None:
    if flag.name in REFUSALS and flag.value is not False:
        raise UsageError(f"Pax's --{flag.name} is not supported: {REFUSALS[flag.name]}.")
    _check_is_taken(command, flag.name)
    if flag.value in ("", [""]) and flag.name != "prompt":
        raise UsageError(f"--{flag.name} needs a value.")
    if flag.present > 1 and flag.name in _ONLY_ONE and (command, flag.name) != ("check", "mesh"):
        raise UsageError(f"{command} takes one --{flag.name}, and was given {flag.present}. Run it for each.")


def _check_is_taken(command: str, name: str) -> None:
    if command not in TAKEN_BY[name]:
        raise UsageError(f"{command} does not take --{name}, which is for {', '.join(TAKEN_BY[name])}.")


def _flag_advice(name: str) -> str:
    if name.isupper() or "." in name:  # It is a setting, with its prefix left out or mistyped.
        return " Did you mean --fdl." + re.sub(r"^f\w{1,3}\.", "", name) + "?"
    return _nearest(f"--{name}", [f"--{known}" for known in (*define(), "flagfile")])


def _nearest(word: str, choices: Sequence[str]) -> str:
    matches = [choice for choice in choices if choice.startswith(word)] or difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {matches[0]}?" if matches else " See rebec --help."
