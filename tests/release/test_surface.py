"""What the manual of the last release shows, as `surface.toml` lists it, still exists."""

import dataclasses
import inspect
import pkgutil
import shutil
import tomllib
from pathlib import Path

import pytest

import rebec
from rebec.cli import flags
from support import command, small_flags

HERE = Path(__file__).parent
SURFACE = {
    section: {name: words.split() for name, words in table.items()}
    for section, table in tomllib.loads((HERE / "surface.toml").read_text()).items()
}


def members(thing):
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return {*dir(thing), *fields, *inspect.get_annotations(thing)}


def test_modules_have_their_names():
    for module, names in SURFACE["modules"].items():
        assert set(names) - set(dir(pkgutil.resolve_name(module))) == set(), module


def test_functions_take_their_arguments_in_order():
    for name, arguments in SURFACE["functions"].items():
        taken = list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(arguments)]
        assert all(listed in ("_", found) for listed, found in zip(arguments, taken, strict=True)), name


def test_classes_have_their_bases_knobs_fields_and_methods():
    for name, words in SURFACE["classes"].items():
        cls = pkgutil.resolve_name(name)
        assert set(words) - members(cls) - {f"({base.__name__})" for base in cls.__mro__} == set(), name


def test_commands_take_their_flags():
    for name, listed in SURFACE["flags"].items():
        commands = set(flags.COMMANDS) if name == "every command" else {name}
        for flag in listed:
            assert flag in ("fdl.", *flags.define()) and flag not in flags.REFUSALS, flag
            assert flag == "fdl_config" or commands <= set(flags.TAKEN_BY[flag]), (name, flag)


def test_paxs_names_resolve():
    for module, names in SURFACE["pax"].items():
        assert set(names) - set(rebec.pax.ALIASES[module]) == set(), module


def paths_in(document, prefix=""):
    if isinstance(document, list):
        return {path for item in document for path in paths_in(item, prefix)}
    items = document.items() if isinstance(document, dict) else ()
    return {path for key, value in items for path in (prefix + key, *paths_in(value, f"{prefix}{key}."))}


@pytest.mark.slow
def test_results_have_their_fields(text_file):
    shutil.copy(text_file, "text.txt")
    run, new = ["--job_log_dir=runs/TinyLm"], small_flags("text.txt")
    arguments = {
        "train": new,
        "export": [*run, "--to=out"],
        "diff": [*run, "--against=TinyLm"],
        "check": [*new, "--mesh=1,2,1"],
        "plan": [*new, "--devices=2"],
        "launch": [*new, "--cluster=slurm", "--dry_run"],
        "sweep": [*new, "--vary=SEED=1,2", "--dry_run"],
        "report": ["runs/TinyLm", "--to=page.html"],
        "list": [],
    }
    for name, fields in SURFACE["json"].items():
        assert set(fields) - paths_in(command(name, *arguments.get(name, run), "--json").json) == set(), name
