"""`rebec decode`: continues prompts, holds a conversation or, with BERT, fills in masks."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

import jax
from rich.progress import MofNCompleteColumn, Progress

from rebec import loading
from rebec.cli.invocation import Invocation, Output
from rebec.core import processes, terminal
from rebec.core.errors import ConfigError
from rebec.inference import prompt_files
from rebec.inference.answers import Answer, Draft, Options
from rebec.inference.model import Model

_log = logging.getLogger(__name__)


def run(invocation: Invocation) -> Output:
    flags = invocation.flags
    options = _options(invocation)
    records = prompt_files.read(flags.prompts) if flags.prompts else None
    screen = terminal.result_stream() if processes.is_leader() and not flags.json else None
    with loading.opened(invocation.request) as model:
        if (flags.chat or flags.system is not None) and flags.prompt is None and records is None:
            answers = _converse(model, flags.system, options, screen, flags.logprobs)
            return Output([_as_document(answer, flags.logprobs) for answer in answers], "")
        named = [(record, record.where) for record in records] if records else [(flags.prompt or "", "The prompt")]
        prompts = [model.encode(prompt, where, chat=flags.chat, system=flags.system) for prompt, where in named]
        if records is None and flags.samples == 1:
            return _continue_one(model, prompts, options, screen, flags.logprobs)
        with _progress(len(prompts) * flags.samples) as watch:
            answers = model.generate(prompts, **options, watch=watch)
    titles = [where for _, where in named for _ in range(flags.samples)]
    if flags.samples > 1:
        titles = [f"{title}, sample {index % flags.samples + 1}" for index, title in enumerate(titles)]
    texts = [f"--- {title}\n{_as_text(answer, flags.logprobs)}" for title, answer in zip(titles, answers, strict=True)]
    return Output([_as_document(answer, flags.logprobs) for answer in answers], "\n".join(texts))


def _options(invocation: Invocation) -> dict[str, Any]:
    """Returns the checked arguments of `Model.generate`."""
    flags = invocation.flags
    if flags.prompts and flags.prompt is not None:
        raise ConfigError("decode takes --prompt or --prompts, not both.")
    names = ("max_tokens", "temperature", "top_k", "top_p", "seed", "samples", "batch_size")
    options: dict[str, Any] = {name: flags[name].value for name in names}
    # A shell passes \n as two characters. Either reading of them stops the text.
    options["stop"] = [*flags.stop, *(text.replace("\\n", "\n").replace("\\t", "\t") for text in flags.stop)]
    Options(**options)
    return options


def _continue_one(
    model: Model, prompts: Sequence[object], options: dict[str, Any], screen: IO[str] | None, with_logprobs: bool
) -> Output:
    stream = Stream(screen) if screen and screen.isatty() and not with_logprobs else None
    (answer,) = model.generate(prompts, **options, watch=stream)
    if not answer.ids and answer.stop == "end":
        _log.info("The model ended the text at once. Try another prompt, or --temperature=1.")
    was_shown = stream is not None and answer.filled is None
    return Output(_as_document(answer, with_logprobs), "" if was_shown else _as_text(answer, with_logprobs))


def _converse(
    model: Model, system: str | None, options: dict[str, Any], screen: IO[str] | None, with_logprobs: bool
) -> list[Answer]:
    """Answers each line of standard input, with all earlier turns in view, until the input ends."""
    if options["samples"] > 1:
        raise ConfigError("A conversation takes one answer at a time. Leave out --samples, or give a --prompt.")
    model.encode("Hello", "A conversation", chat=True, system=system)  # A model that cannot chat is refused first.
    model.load()
    messages: list[dict[str, str]] = []
    answers = []
    for line in _lines():
        asked = [*messages, {"role": "user", "content": line}]
        try:
            prompt = model.encode(asked, "The conversation", system=system)
        except ConfigError as error:
            if not _is_typed():
                raise
            _log.error("%s That message is left out.", error)
            continue
        try:
            (answer,) = model.generate([prompt], **options, watch=Stream(screen) if screen else None)
        except KeyboardInterrupt:
            if jax.process_count() > 1 or not _is_typed():  # Other processes would write on.
                raise
            _log.info("\nThat message and its answer are left out. Ctrl-D ends the conversation.")
            continue
        if with_logprobs and screen:
            print(_summed_logprob(answer), file=terminal.Forgiving(screen), flush=True)
        if answer.stop == "max_tokens":
            _log.info("The answer was cut after %s tokens. --max_tokens allows more.", f"{len(answer.ids):,}")
        messages = [*asked, {"role": "assistant", "content": answer.text}]
        answers.append(answer)
    if not answers and not _is_typed():
        raise ConfigError("A chat with no prompt is a conversation, and its input is empty. Give a --prompt.")
    return answers


def _is_typed() -> bool:
    return any(processes.gather(processes.is_leader() and sys.stdin is not None and sys.stdin.isatty()).values())


def _lines() -> Iterator[str]:
    """Yields the lines of process 0's standard input that are not blank, in every process."""
    if is_typed := _is_typed():
        _log.info("Type a message and press Enter. Ctrl-D ends the conversation.")
    while True:
        line = None
        if processes.is_leader() and sys.stdin is not None:
            terminal.console.out("> " if is_typed else "", end="")
            line = sys.stdin.readline()
        if not (line := processes.gather(line).get(0)):
            terminal.console.out("\n" if is_typed and processes.is_leader() else "", end="")
            return
        if line.strip():
            yield line.rstrip("\r\n")


@contextlib.contextmanager
def _progress(count: int) -> Iterator[Callable[[Draft], None] | None]:
    """Shows a bar on a terminal. Elsewhere it yields None, so that the model logs its own lines of progress."""
    start = time.monotonic()
    answers = "1 answer" if count == 1 else f"{count:,} answers"
    _log.info("Writing %s. Compiling...", answers)
    if terminal.console.is_terminal and processes.is_leader():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=terminal.console, transient=True) as bar:
            task = bar.add_task("Answers", total=count)
            yield lambda draft: bar.advance(task, draft.stop is not None)
    else:
        yield None
    _log.info("Wrote %s in %.0f s", answers, time.monotonic() - start)


def _as_document(answer: Answer, with_logprobs: bool) -> dict[str, object]:
    document: dict[str, object] = {"text": answer.text, "ids": answer.ids}
    document |= {"stop": answer.stop} if answer.filled is None else {"filled": answer.filled}
    return document | {"logprobs": answer.logprobs} if with_logprobs else document


def _as_text(answer: Answer, with_logprobs: bool) -> str:
    text = answer.text if answer.filled is None else answer.filled
    return f"{text}\n{_summed_logprob(answer)}" if with_logprobs else text


def _summed_logprob(answer: Answer) -> str:
    return f"Log-probability {sum(answer.logprobs):.4f}, over {len(answer.ids):,} tokens"


class Stream:
    """Prints an answer's text as it grows."""

    def __init__(self, screen: IO[str]) -> None:
        self._screen = terminal.Forgiving(screen)
        self._num_shown = 0

    def __call__(self, draft: Draft) -> None:
        text = draft.text
        self._screen.write(terminal.printable(text[self._num_shown :]) + ("\n" if draft.stop else ""))
        self._screen.flush()
        self._num_shown = max(self._num_shown, len(text))
