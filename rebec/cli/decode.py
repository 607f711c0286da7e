"""`rebec decode`: continues a prompt or, with BERT, fills in its masks."""

import sys
from typing import TextIO

from rebec import loading
from rebec.cli.invocation import Invocation, Output
from rebec.core import terminal
from rebec.inference.answers import Draft


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    screen = sys.__stdout__  # While a command runs, sys.stdout leads to standard error.
    watch = Stream(screen) if screen is not None and screen.isatty() and not flags.json else None
    options = {name: flags[name].value for name in ("max_tokens", "temperature", "top_k", "top_p", "seed")}
    with loading.opened(invocation.request) as model:
        prompt = model.encode(flags.prompt or "", chat=flags.chat)
        (answer,) = model.generate([prompt], **options, watch=watch)
    if answer.filled is not None:
        return Output({"text": answer.text, "ids": answer.ids, "filled": answer.filled}, answer.filled)
    return Output({"text": answer.text, "ids": answer.ids, "stop": answer.stop}, "" if watch else answer.text)


class Stream:
    """Prints an answer's text as it grows."""

    def __init__(self, screen: TextIO) -> None:
        self._screen = screen
        self._num_shown = 0

    def __call__(self, draft: Draft) -> None:
        text = draft.text
        end = "\n" if draft.stop else ""
        print(terminal.printable(text[self._num_shown :]), end=end, file=self._screen, flush=True)
        self._num_shown = max(self._num_shown, len(text))
