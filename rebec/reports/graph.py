"""Draws a job's configs as a graph, with Fiddle and Graphviz."""

import copy
import re
import shutil
from pathlib import Path

import fiddle as fdl

from rebec.core import publishing
from rebec.core.config_trees import configs_in
from rebec.core.errors import ConfigError
from rebec.layers import Config
from rebec.runs import settings
from rebec.trainer.job import Job

# A graph ends with this mark, so that a later graph may replace it. Readers of PNG ignore what follows the image.
_MARK = b"Drawn by rebec show"
_SIGNATURE = re.compile(_MARK)
# How each format holds the mark.
_COMMENTS = {"dot": b"// %b\n", "gv": b"// %b\n", "svg": b"<!-- %b -->\n", "pdf": b"%% %b\n", "png": b"%b"}


def draw(job: Job, file: Path) -> None:
    """Writes the graph to a file, in the format that its suffix names."""
    from fiddle import graphviz

    kind = file.suffix.lower()[1:]
    if kind not in _COMMENTS:
        raise ConfigError(f"--graph={file} must end in .dot, .svg, .png or .pdf.")
    is_source = kind in ("dot", "gv")
    if not is_source and not shutil.which("dot"):
        raise ConfigError(f"A .{kind} graph needs Graphviz's program dot. Install that, or ask for a .dot file.")
    configs = copy.deepcopy({"task": job.task_config, "train_input": job.train_input, "eval_inputs": job.eval_inputs})
    _drop_empty_mappings(configs["task"])
    _shorten_values(configs)
    graph = graphviz.render(configs)
    graph.attr(rankdir="LR")
    content = graph.source.encode(errors="backslashreplace") if is_source else graph.pipe(format=kind)
    publishing.write_named_file(file, content + _COMMENTS[kind] % _MARK, _SIGNATURE, "--graph")


def _drop_empty_mappings(configs: object) -> None:
    """Removes the sharding mappings that set nothing. Every layer has two, which would crowd the graph."""
    for config in configs_in(configs):
        for name, value in fdl.ordered_arguments(config).items():
            if str(name).endswith("_split_dims_mapping") and isinstance(value, Config) and not value.__arguments__:
                delattr(config, str(name))


def _shorten_values(configs: object) -> None:
    """Replaces each value with its form in config.json. Fiddle would draw credentials and data in full."""
    for config in configs_in(configs):
        for name, value in fdl.ordered_arguments(config).items():
            if isinstance(name, str) and not configs_in(value):
                config.__arguments__[name] = settings.flatten(value, name)[name]
