"""Converts configs to and from Fiddle's JSON, and packs that JSON into a "word": one command-line argument."""

import base64
import json
import os
import zlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from fiddle import daglish
from fiddle.experimental import serialization

from rebec.core import redaction
from rebec.core.config import adopted
from rebec.core.config_trees import config_fields, configs_in, configs_with_paths, joined
from rebec.core.errors import ConfigError
from rebec.runs.plain_values import plain

PREFIX = "saved:"


def portable(root: object) -> Any:
    """Returns a copy with values that Fiddle can write, such as text in place of a path. It refuses a credential."""

    def convert(value: object, state: daglish.State) -> object:
        if isinstance(value, np.dtype):
            return getattr(jnp, value.name, value)
        if isinstance(value, np.generic):
            return value.item()
        return os.fspath(value) if isinstance(value, os.PathLike) else state.map_children(value)

    root = daglish.MemoizedTraversal.run(convert, root)
    table = {
        joined(path, name): plain(value)
        for path, config in configs_with_paths(root)
        for name, value in config_fields(config).items()
        if isinstance(value, str | list | tuple | dict) and not configs_in(value)
    } or {"": plain(root)}
    for path, hidden in zip(table, redaction.hide_within(table).values(), strict=True):
        if hidden != table[path]:
            raise ConfigError(f"{path} holds a credential. Have its class read that from os.environ.")
    return root


def to_json(root: object) -> str:
    """Returns Fiddle's JSON for a config, or raises a ConfigError that names the first value that it cannot hold."""
    try:
        return serialization.dump_json(portable(root), indent=1)
    except (serialization.UnserializableValueError, serialization.PyrefPolicyError, AttributeError) as error:
        raise ConfigError(
            f"The config cannot be saved: {_first_unsaved(root) or error}. A saved config holds numbers, text, "
            "configs, and classes and functions that can be imported. Give a config of what makes the value."
        ) from None


def _first_unsaved(root: object) -> str | None:
    for value, path in daglish.iterate(portable(root)):
        if serialization.find_node_traverser(type(value)) is None:
            try:
                serialization.dump_json(value)
            except (serialization.UnserializableValueError, serialization.PyrefPolicyError, AttributeError):
                return f"{daglish.path_str(path).lstrip('.')} is a {type(value).__name__} that has no name to import"
    return None


def names_in(text: str) -> list[tuple[str, str]]:
    """Returns the module and the name of everything that loading this JSON would import."""

    def within(node: object) -> Iterator[tuple[str, str]]:
        if isinstance(node, dict) and node.get("type") == "pyref":
            yield str(node.get("module")), str(node.get("name"))
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            yield from within(child)

    return list(dict.fromkeys(within(json.loads(text))))


def from_json(text: str) -> Any:
    """Loads a config, which imports whatever it names. The caller must have checked that it can be trusted."""
    try:
        return adopted(serialization.load_json(text))
    except ModuleNotFoundError as error:
        advice = "Run this in its project, or name its file with --module."
        raise ConfigError(f"The saved config needs the module {error.name}. {advice}") from None
    except (AttributeError, LookupError, TypeError, ValueError, AssertionError) as error:
        raise ConfigError(f"The saved config does not fit the code at hand: {error!s:.200}") from None
    except (serialization.DeserializationError, serialization.PyrefPolicyError) as error:
        raise ConfigError(f"Fiddle cannot load the saved config: {error!s:.200}") from None


def to_word(text: str) -> str:
    """Compresses JSON into one command-line argument, which is "saved:" followed by base32.

    Base64 could by chance look like a credential, and then be redacted.
    """

    def without_paths(node: dict[str, Any]) -> dict[str, Any]:
        """Drops Fiddle's notes of where each value occurs, which only a person who reads the file needs."""
        return {key: value for key, value in node.items() if key != "paths"} if "type" in node else node

    text = json.dumps(json.loads(text, object_hook=without_paths))
    return PREFIX + base64.b32encode(zlib.compress(text.encode(), 9)).decode()


def from_word(word: str) -> str:
    try:
        return zlib.decompress(base64.b32decode(word.removeprefix(PREFIX))).decode()
    except (ValueError, zlib.error):
        raise ConfigError(f"{word:.30}... is no whole saved config. Name its file with --fdl_config_file.") from None
