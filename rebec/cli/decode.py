"""`rebec decode`: continues a prompt or, with BERT, fills in its masks."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import TextIO

from rebec import api
from rebec.cli.invocation import Invocation, Output
from rebec.core import terminal
from rebec.inference.generation import Filling, Options


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    options = Options(flags.max_tokens, flags.temperature, flags.top_k, flags.top_p, flags.seed, flags.chat)
    screen = sys.__stdout__  # While a command runs, sys.stdout leads to standard error.
    collect = None
    if screen is not None and screen.isatty() and not flags.json:
        collect = functools.partial(stream, screen=screen)
    answer = api.decode(invocation.request, flags.prompt or "", options, collect)
    if isinstance(answer, Filling):
        return Output(answer._asdict(), answer.filled)
    return Output(answer._asdict(), "" if collect else answer.text)


def stream(tokens: Iterable[int], as_text: Callable[[list[int]], str], screen: TextIO) -> list[int]:
    """Prints the text of `tokens` as they arrive, and returns their ids.

    A character may span several tokens, so it is held back until its last token has arrived.
    """
    ids = []
    num_shown = 0
    try:
        for token in tokens:
            ids.append(token)
            text = as_text(ids).rstrip("\N{REPLACEMENT CHARACTER}")
            print(terminal.printable(text[num_shown:]), end="", file=screen, flush=True)
            num_shown = max(num_shown, len(text))
    finally:
        print(terminal.printable(as_text(ids)[num_shown:]), file=screen)
    return ids
