"""Every package says what it owns, and import-linter holds it to a contract."""

import ast
import tomllib

from support import ROOT


def packages():
    """Each package's first file, by the package's name."""
    folders = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    return {
        ".".join([name, *file.parent.relative_to(ROOT / folder).parts]): file
        for name, folder in folders.items()
        for file in (ROOT / folder).rglob("__init__.py")
    }


def test_every_package_has_a_docstring():
    assert [name for name, file in packages().items() if not ast.get_docstring(ast.parse(file.read_text()))] == []


def test_every_subpackage_is_in_an_import_contract():
    """The first contract is exhaustive, so import-linter itself misses no package of the top level."""
    first, *others = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    named = {name for contract in others for value in contract.values() if isinstance(value, list) for name in value}
    subpackages = {name for name in packages() if name.count(".") > 1}
    assert first["exhaustive"] and "rebec.layers.kernels" in subpackages
    assert subpackages - named == set()
