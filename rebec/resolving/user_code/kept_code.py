"""Prepares the copy of the user's modules for a run or a job, without credentials or files that git ignores."""

import ast
import fnmatch
import importlib.util
import io
import re
import subprocess
import tokenize
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rebec.core import redaction
from rebec.resolving.user_code import modules
from rebec.resolving.user_code.modules import Module


class KeptCode(NamedTuple):
    """The files of a copy of the user's code, and what was left out of it."""

    files: dict[str, bytes]  # The content of each file, by its path in the copy.
    folders: dict[str, str]  # The folder that each path was imported from, also for the files that are left out.
    ignored: list[Path]  # The files that are left out because git ignores them.
    credentials: dict[str, dict[str, str]]  # For each path, the environment variables that its copy reads instead.

    def notes(self) -> Iterator[str]:
        """Yields sentences that tell the user what is left out, and what takes its place."""
        for file in self.ignored:
            yield f"{file} is not copied, since git ignores it. It is read where it lies."
        for path, variables in self.credentials.items():
            yield f"The copy of {path} holds no credential. It reads {', '.join(variables)} from the environment."


def keep(needed: Sequence[Module], named: Collection[str]) -> KeptCode:
    """Returns the copy of the `needed` modules.

    `named` are the modules of the experiment and its fiddlers, which are kept even if git ignores them.
    """
    originals = [module.file for module in needed if module.file == module.original and module.name not in named]
    ignored = ignored_by_git(originals)
    kept = KeptCode(files={}, folders={}, ignored=[], credentials={})
    for module in needed:
        if module.path in kept.folders:
            continue
        kept.folders[module.path] = str(module.folder)
        if module.file in ignored:
            kept.ignored.append(module.file)
            continue
        kept.files[module.path], credentials = without_credentials(module.file.read_bytes())
        if credentials:
            kept.credentials[module.path] = credentials
    return kept


def ignored_by_git(files: Collection[Path]) -> set[Path]:
    ignored = set()
    for folder in {file.parent for file in files}:
        names = [file.name for file in files if file.parent == folder]
        command = ["git", "check-ignore", "--stdin", "-z"]
        listed = "\0".join(f"./{name}" for name in names)
        try:
            result = subprocess.run(command, cwd=folder, input=listed, capture_output=True, errors="surrogateescape")
        except OSError:
            result = None
        if result and result.returncode in (0, 1):
            ignored |= {folder / name for name in result.stdout.split("\0") if name}
        else:
            ignored |= {folder / name for name in names if _matches_a_gitignore(folder / name)}
    return ignored


def _matches_a_gitignore(file: Path) -> bool:
    """Approximates `git check-ignore`, for when git is missing or the project was copied without its repository."""
    is_ignored = False
    for folder in reversed(file.parents):
        rules = folder / ".gitignore"
        if not rules.is_file():
            continue
        parts = file.relative_to(folder).parts
        prefixes = ["/".join(parts[: index + 1]) for index in range(len(parts))]
        for line in rules.read_text(errors="replace").splitlines():
            pattern = line.strip().removeprefix("!").removeprefix("**/").rstrip("/")
            candidates = prefixes if "/" in pattern else parts
            if fnmatch.filter(candidates, pattern.lstrip("/")):
                is_ignored = not line.startswith("!")
    return is_ignored


def without_credentials(code: bytes) -> tuple[bytes, dict[str, str]]:
    """Returns the code with each credential replaced by a read of an environment variable, and those variables."""
    tree = modules.parse(code)
    literals = sorted(_credentials(tree), key=lambda pair: (pair[1].lineno, pair[1].col_offset))
    text = importlib.util.decode_source(code) if tree.body else ""
    if not literals and not redaction.spans_of_known_forms(text):
        return code, {}
    # The copy is written as UTF-8, whatever encoding the original declares.
    text = re.sub(r"\A((?:#.*\n)?#.*coding[:=]\s*)[\w.-]+", r"\1utf-8", text)
    lines = text.encode().splitlines(keepends=True)
    variables: dict[str, str] = {}
    for name, node in reversed(literals):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        newlines = "\n" * (last - first)  # These keep the line numbers of the code that follows.
        replacement = f"({_rewritten(node, name, variables)}{newlines})"
        line = lines[first][: node.col_offset] + replacement.encode() + lines[last][node.end_col_offset :]
        lines[first : last + 1] = line.splitlines(keepends=True)
    return _with_hidden_comments(b"".join(lines).decode()).encode(), variables


def _rewritten(node: ast.expr | ast.Expr, name: str, variables: dict[str, str]) -> str:
    """Returns code for a literal that reads its credentials from the environment, and adds them to `variables`.

    `name` is what the source calls the literal. The environment variables are named after it.
    """
    match node:
        case ast.Expr(value=ast.Constant(value=str(docstring))):
            return repr(redaction.hide(docstring))
        case ast.JoinedStr(values=parts):
            return " + ".join(_rewritten(part, name, variables) for part in parts)
        case ast.Constant(value=str(text)):
            return _spliced(text, name, variables)
        case ast.Constant(value=bytes(content)) if b"\0" in content:  # No environment variable can hold that byte.
            return f'b"".fromhex({_read(f"{name}_HEX", content.hex(), variables)})'
        case ast.Constant(value=bytes(content)):
            return f'({_spliced(content.decode("latin-1"), name, variables)}).encode("latin-1")'
        case ast.expr():  # The node is a field of an f-string.
            return ast.unparse(ast.JoinedStr([node]))
    raise AssertionError(ast.dump(node))


def _spliced(text: str, name: str, variables: dict[str, str]) -> str:
    """Returns code for a string, in which only the credentials are read from the environment and the rest stays."""
    if redaction.is_credential(name, text):
        return _read(name, text, variables)
    pieces = []
    position = 0
    for start, end in redaction.spans_of_known_forms(text):
        pieces += [repr(text[position:start]), _read(f"{name or 'REBEC'}_CREDENTIAL", text[start:end], variables)]
        position = end
    return " + ".join([*pieces, repr(text[position:])])


def _read(name: str, value: str, variables: dict[str, str]) -> str:
    """Adds the value to `variables` under a name of its own, and returns code that reads that variable."""
    variable = re.sub(r"\W", "_", name).upper()
    while variables.setdefault(variable, value) != value:
        variable += "_"
    return f'__import__("os").getenv("{variable}", "")'


def _with_hidden_comments(text: str) -> str:
    lines = io.StringIO(text).readlines()
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            number, start = token.start
            _, end = token.end
            line = lines[number - 1]
            lines[number - 1] = line[:start] + redaction.hide(token.string) + line[end:]
    return "".join(lines)


def _credentials(node: ast.AST, name: str = "") -> Iterator[tuple[str, ast.expr | ast.Expr]]:
    """Yields each literal under `node` that is or holds a credential, with the name that the code gives it."""
    match node:
        case ast.Constant(value=str() | bytes() as content):
            text = content if isinstance(content, str) else content.decode("latin-1")
            if redaction.is_credential(name, text) or redaction.spans_of_known_forms(text):
                yield name, node
        case ast.JoinedStr(values=parts):
            if any(any(_credentials(part)) for part in parts if isinstance(part, ast.Constant)):
                yield "", node  # A name describes the whole f-string, and not its constant parts.
            return
        case ast.Expr(value=ast.Constant(value=docstring)):
            if isinstance(docstring, str) and redaction.spans_of_known_forms(docstring):
                yield name, node
            return
        case ast.MatchValue():  # A pattern cannot hold a call, so its literal cannot be replaced.
            return
    names = _names_of_children(node, name)
    for child in ast.iter_child_nodes(node):
        yield from _credentials(child, names.get(child, ""))


def _names_of_children(node: ast.AST, name: str) -> dict[ast.AST | None, str]:
    """Returns the names that a node, which is called `name`, gives to its children: variables, keywords or keys."""
    match node:
        case ast.Tuple(elts=[_, password]) | ast.List(elts=[_, password]) if redaction.is_login(name):
            return {password: f"{name}_password"}
        case ast.Call(func=function, args=[_, password]) if ast.unparse(function).endswith("Auth"):
            return {password: "auth_password"}
        case ast.Assign(targets=[target, *_], value=value) | ast.AnnAssign(target=target, value=value):
            return {value: re.findall(r"\w+", ast.unparse(target))[-1]}
        case ast.keyword(arg=str(keyword), value=value):
            return {value: keyword}
        case ast.arguments(args=positional, defaults=defaults, kwonlyargs=keywords, kw_defaults=keyword_defaults):
            pairs = [
                *zip(positional[::-1], defaults[::-1], strict=False),
                *zip(keywords, keyword_defaults, strict=True),
            ]
            return {default: argument.arg for argument, default in pairs}
        case ast.Call(func=function, args=[ast.Constant(value=str(variable)), default]):
            return {default: variable} if re.search(r"environ\.\w+$|getenv$", ast.unparse(function)) else {}
        case ast.Dict(keys=keys, values=values):
            # A dict of labels or words may well have a key such as "password". A credential has digits.
            entries = (pair for pair in zip(keys, values, strict=True) if re.search(r"\d", ast.unparse(pair[1])))
            return {value: str(key.value) for key, value in entries if isinstance(key, ast.Constant)}
    return {}
