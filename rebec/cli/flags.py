"""The command line: its commands and flags, their help, and their parsing. Nothing here imports JAX."""

import dataclasses
import difflib
import re
from collections.abc import Sequence
from typing import Any

from absl import flags


class UsageError(Exception):
    """The command line itself is wrong."""


_EXPERIMENT = ("exp", "job_log_dir", "fdl.", "mesh", "cpu_devices", "cache_dir")
_TRAINING = (
    "allow_config_change",
    "profile",
    "deterministic",
    "enable_checkpoint_saving",
    "enable_summary_writer",
    "jax_profiler_port",
)

# For each command: what it does, and the flags that it takes beside --json.
COMMANDS = {
    "train": (
        "Trains, or resumes. The default.",
        (*_EXPERIMENT, "restore_checkpoint_step", *_TRAINING, "eval_on_test"),
    ),
    "eval": ("Scores a checkpoint on all of the evaluation data.", (*_EXPERIMENT, "restore_checkpoint_step")),
    "export": ("Writes a checkpoint's weights to a file.", (*_EXPERIMENT, "restore_checkpoint_step", "to", "format")),
    "show": ("Prints an experiment's knobs, its config, and what each device holds.", _EXPERIMENT),
    "check": ("Proves that several meshes give the same run.", _EXPERIMENT),
    "list": ("Lists the registered experiments.", ()),
}

# Pax's flags that have nothing left to do, with the reason.
_NOTES = {
    "jax_fully_async_checkpoint": "checkpoints are always written in the background",
    "globally_use_hardware_rng": "random draws always use the generator that is the same on every mesh",
    "tfds_data_dir": "Rebec does not read TensorFlow datasets",
    "exit_after_ondemand_checkpoint": "SIGTERM always saves and then exits",
    "tensorstore_use_ocdbt": "checkpoints always use OCDBT",
    "enforce_restore_shape_check": "shapes are always checked",
    "alsologtostderr": "the log always goes to standard error",
    "logtostderr": "the log always goes to standard error",
}
# Those that are refused when they are switched on, with what to do instead.
_REFUSALS = {
    "decode_during_train": "Rebec does not decode",
    "eval_during_decode": "Rebec does not decode",
    "enable_auto_sharding": "choose a layout with --fdl.SHARDING",
    "restore_checkpoint_dir": "name a run with --job_log_dir, or initial weights with --fdl.INIT_FROM",
    "multiprocess_gpu": "Rebec runs as one process, which uses all the devices of its machine",
    "server_addr": "Rebec runs as one process",
    "num_hosts": "Rebec runs as one process",
    "host_idx": "Rebec runs as one process",
}
_PAX_TEXT_FLAGS = ("tfds_data_dir", "restore_checkpoint_dir", "server_addr", "num_hosts", "host_idx")


def _define() -> flags.FlagValues:
    values = flags.FlagValues()
    into: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("exp", None, "A registered name, module.Class or file.py:Class.", **into)
    flags.DEFINE_string(
        "job_log_dir", None, "The run directory; runs/<Class> by default. Enough alone for a run.", **into
    )
    flags.DEFINE_multi_string(
        "mesh", [], "The size of each mesh axis, such as 1,4,2 or 1,-1,2; or auto. check takes several.", **into
    )
    flags.DEFINE_integer("cpu_devices", None, "Runs on this many virtual CPU devices.", 1, 4096, **into)
    flags.DEFINE_string("cache_dir", None, "Where token caches live; the user's cache folder by default.", **into)
    flags.DEFINE_integer(
        "restore_checkpoint_step", None, "Uses this step, not the newest. train rolls back.", 0, **into
    )
    flags.DEFINE_bool("allow_config_change", False, "Resumes although settings or data have changed.", **into)
    flags.DEFINE_bool("profile", False, "Records a profile of a few steps under the run's summaries.", **into)
    flags.DEFINE_bool("deterministic", False, "On a GPU, gives the same bits every time, at some cost.", **into)
    flags.DEFINE_string("to", None, "The folder to export to.", **into)
    flags.DEFINE_enum("format", "safetensors", ["safetensors"], "The format to export: safetensors.", **into)
    flags.DEFINE_bool("json", False, "Prints the result as one JSON document.", **into)

    # Pax's, which the help leaves out.
    flags.DEFINE_alias("fdl_config", "exp", **into)
    flags.DEFINE_enum("mode", None, ["train", "eval"], "", **into)
    flags.DEFINE_integer("jax_profiler_port", None, "", 1, 65535, **into)
    for name in ("eval_on_test", "enable_checkpoint_saving", "enable_summary_writer"):
        flags.DEFINE_bool(name, True, "", **into)
    for name in (*_NOTES, *_REFUSALS):
        (flags.DEFINE_string if name in _PAX_TEXT_FLAGS else flags.DEFINE_bool)(name, None, "", **into)
    return values


@dataclasses.dataclass(frozen=True)
class Invocation:
    command: str
    flags: flags.FlagValues
    settings: dict[str, str]  # From --fdl.NAME=VALUE.
    notes: list[str]


def parse(arguments: Sequence[str]) -> Invocation:
    values, settings, others = _define(), {}, []
    for argument in arguments:
        name, has_value, value = argument.removeprefix("--fdl.").partition("=")
        if not argument.startswith("--fdl."):
            others.append(argument)
        elif has_value:
            settings[name] = value
        else:
            raise UsageError(f"{argument} needs a value, as in {argument}=VALUE.")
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

    command = words[0] if words else values.mode or "train"
    if command not in COMMANDS:
        advice = _nearest(command, COMMANDS) if command.islower() else f" Did you mean --exp={command}?"
        raise UsageError(f"There is no command {command}.{advice}")
    if len(words) > 1 or values.mode not in (None, command):
        extra = words[1] if len(words) > 1 else f"--mode={values.mode}"
        raise UsageError(f"{extra} is one argument too many. Write flags as --name=value, and quote globs and spaces.")
    if len(values.mesh) > 1 and command != "check":
        raise UsageError(f"{command} takes one --mesh, and was given {len(values.mesh)}.")
    given = [name for name in values if values[name].present]
    for name in given + ["fdl."] * bool(settings):
        _check_flag(command, name, values[name].value if name in values else None)
    if "deterministic" in given:  # As a setting, so that the run keeps it.
        settings["train.deterministic"] = str(values.deterministic)
    notes = [f"--{name} has nothing to do: {_NOTES[name]}." for name in given if name in _NOTES]
    return Invocation(command, values, settings, notes)


def _check_flag(command: str, name: str, value: Any) -> None:
    asks_nothing = value is False or (name, value) in [("num_hosts", "1"), ("host_idx", "0")]
    if name in _REFUSALS and not asks_nothing:
        raise UsageError(f"Pax's --{name} is not supported: {_REFUSALS[name]}.")
    if name not in (*COMMANDS[command][1], "json", "mode", "fdl_config", *_NOTES, *_REFUSALS):
        takers = ", ".join(other for other, (_, names) in COMMANDS.items() if name in names)
        raise UsageError(f"{command} does not take --{name}, which is for {takers}.")
    if value in ("", [""]):
        raise UsageError(f"--{name} needs a value.")


def usage() -> str:
    values = _define()
    # absl adds to the help of some kinds of flag, before or after ours, and makes one up for Pax's.
    helps = {name: re.search(r"[A-Z].*\.(?=;|$)", values[name].help, re.MULTILINE) for name in values}
    entries = {f"--{name}": found[0] for name, found in helps.items() if found and name != "fdl_config"}
    entries["--fdl.KNOB=V"] = "Sets a knob, such as --fdl.NUM_LAYERS=4."
    entries["--fdl.a.b=V"] = "Edits the built task, such as --fdl.train.random_seed=7."
    return "\n".join(
        [
            "Usage: rebec [COMMAND] --exp=EXPERIMENT [flags]",
            "Try:   rebec --exp=TinyLm",
            "\nCommands:",
            *(f"  {name:<9}{about}" for name, (about, _) in COMMANDS.items()),
            "\nFlags:",
            *(f"  {name:<27}{about}" for name, about in entries.items()),
            "\nExit status: 0 done, 2 your mistake, 1 any other failure; after saving, 75 SIGTERM, 130 Ctrl-C.",
        ]
    )


def _nearest(word: str, choices: Any) -> str:
    matches = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {matches[0]}?" if matches else " See rebec --help."
