"""Nothing that `surface.toml` lists may go, and nothing becomes public without being listed."""

import dataclasses
import inspect
import pkgutil
import shutil
import tomllib
from pathlib import Path

import pytest

import rebec
from rebec.cli import flags
from rebec.experiments.knobs import knob_names
from support import command, small_flags

HERE = Path(__file__).parent
SURFACE = {
    section: {name: words.split() for name, words in table.items()}
    for section, table in tomllib.loads((HERE / "surface.toml").read_text()).items()
}


def members(thing):
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return {*dir(thing), *fields, *inspect.get_annotations(thing)}


def listed(cls):
    """The members that are listed for a class or for its bases."""
    classes = SURFACE["classes"].items()
    return {word for name, words in classes if issubclass(cls, pkgutil.resolve_name(name)) for word in words}


def test_modules_export_what_is_listed():
    assert {name: sorted(pkgutil.resolve_name(name).__all__) for name in SURFACE["modules"]} == SURFACE["modules"]
    exported = [f"{module}.{name}" for module, names in SURFACE["modules"].items() for name in names]
    things = set(map(id, map(pkgutil.resolve_name, [*SURFACE["classes"], *SURFACE["functions"]])))
    assert [name for name in exported if callable(x := pkgutil.resolve_name(name)) and id(x) not in things] == []


def test_functions_take_their_arguments_in_order():
    for name, arguments in SURFACE["functions"].items():
        assert list(inspect.signature(pkgutil.resolve_name(name)).parameters)[: len(arguments)] == arguments, name


def test_classes_have_their_bases_knobs_fields_and_methods():
    for name, words in SURFACE["classes"].items():
        cls = pkgutil.resolve_name(name)
        assert set(words) - members(cls) - {f"({base.__name__})" for base in cls.__mro__} == set(), name
        if issubclass(cls, rebec.BaseExperiment):
            assert set(knob_names(cls)) - listed(cls) == set(), name


def test_commands_take_their_flags():
    taken = {name: sorted(set(each.flags)) for name, each in flags.COMMANDS.items()}
    others = set(flags.define()) - {flag for each in taken.values() for flag in each} - set(flags.REFUSALS)
    assert taken | {"every command": sorted(others)} == SURFACE["flags"]


def test_paxs_names_resolve():
    assert {module: sorted(names) for module, names in rebec.pax.ALIASES.items()} == SURFACE["pax"]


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
    assert list(SURFACE["json"]) == list(flags.COMMANDS)
    for name, fields in SURFACE["json"].items():
        assert set(fields) - paths_in(command(name, *arguments.get(name, run), "--json").json) == set(), name
