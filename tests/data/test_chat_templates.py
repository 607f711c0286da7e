"""Every chat template that `trl` ships, against Transformers.

Each text in the conversations is a word of its own, so where it went can be read off Transformers' tokens.
"""

import collections
import contextlib
import datetime
import json
import os
import re

import jinja2
import numpy as np
import pytest
from chat_files import shipped_templates, stand_in

from rebec.core.errors import ConfigError
from rebec.data import chat, tokenizers

pytestmark = pytest.mark.slow

WORD = re.compile(r"zq[a-z]+")
PORT = {"type": "object", "properties": {"zqport": {"type": "string", "description": "A port."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "zqtide", "description": "zqtimes", "parameters": PORT}}]


def says(role, word, **fields):
    return {"role": role, "content": f"zq{word} é." if word else "", **fields}


def calls(*ports):
    functions = [{"name": "zqtide", "arguments": {"zqport": f"zq{port}"}} for port in ports]
    return [{"id": f"abc123xy{n}", "type": "function", "function": function} for n, function in enumerate(functions)]


def result(word, number=0):
    return says("tool", word, tool_call_id=f"abc123xy{number}", name="zqtide")


ASK, AGAIN, PEAR, PLUM = (
    says("user", "ask"),
    says("user", "again"),
    says("assistant", "pear"),
    says("assistant", "plum"),
)
INLINE = {"role": "assistant", "content": "<think>\nzqhmm\n</think>\n\nzqpear é."}
CONVERSATIONS = {
    "two answers": [ASK, PEAR, AGAIN, PLUM],
    "a system message": [says("system", "brief"), ASK, PEAR],
    "an answer with weight 0": [ASK, PEAR | {"weight": 0}, AGAIN, PLUM],
    "reasoning_content": [ASK, PEAR | {"reasoning_content": "zqhmm"}],
    "thinking": [ASK, PEAR | {"thinking": "zqhmm"}],
    "<think> in the content": [ASK, INLINE],
    "<think> in an earlier answer": [ASK, INLINE, AGAIN, PLUM],
    "a call and its result": [ASK, says("assistant", "", tool_calls=calls("brest")), result("noon"), PLUM],
    "text beside a call": [ASK, says("assistant", "look", tool_calls=calls("brest"))],
    "two calls at once": [
        *(ASK, says("assistant", "", tool_calls=calls("brest", "cork"))),
        *(result("noon"), result("dusk", 1), PLUM),
    ],
}


class FixedClock(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2024, 7, 26)


def words_of(message):
    said = {name: value for name, value in message.items() if name != "name"}
    return WORD.findall(json.dumps(said).replace("\\n", " "))


def their_text(theirs, messages, tools, **options):
    """Returns Transformers' text for the first usual form of the messages in which it shows every word, or None."""
    wanted = [word for message in messages for word in words_of(message)] + ["zqtimes"] * bool(tools)
    with_nulls = [message | {"content": message["content"] or None} for message in messages]
    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in [in_parts] if re.search("idefics|llava|smolvlm", theirs.name_or_path) else [with_nulls, messages]:
        with contextlib.suppress(jinja2.TemplateError, TypeError):
            text = theirs.apply_chat_template(form, tools, tokenize=False, **options)
            if all(word in text for word in wanted):
                return text
    return None


def check(ours, theirs, messages, tools):
    """Returns whether Rebec accepts the conversation, after checking that it is right to, and its ids and mask."""
    text = their_text(theirs, messages, tools)
    try:
        ((ids, is_scored),) = chat.encode_chats(ours, [[messages, tools]])
    except ConfigError as error:
        assert text is None and "CHAT_TEMPLATE" in str(error)
        return False
    assert text is not None
    encoding = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
    expected, offsets = encoding["input_ids"], np.array(encoding["offset_mapping"])
    # Rebec stops after the last closer, and adds an end token if that is no special token.
    length = len(ids) - (ids.tolist() != expected[: len(ids)])
    assert ids[:length].tolist() == expected[:length] and ids[length:].tolist() in ([], [ours.end_id])
    assert is_scored[-1]

    in_text = np.zeros(len(text), bool)
    for start, end in offsets[:length][is_scored[:length]]:
        in_text[start:end] = True
    runs = np.flatnonzero(np.diff(in_text, prepend=False, append=False)).reshape(-1, 2)
    learned = [turn for turn, m in enumerate(messages) if m["role"] == "assistant" and m.get("weight", 1)]
    assert len(runs) == len(learned)
    stops = [*theirs.convert_ids_to_tokens(chat.stop_ids(ours, True)), *chat.stop_texts(ours, True)]
    for turn, (start, end) in zip(learned, runs, strict=True):
        scored = text[start:end]
        assert set(WORD.findall(scored)) == set(words_of(messages[turn]))
        # Decoding goes on until the end of the answer, and no further. Only gpt-oss closes earlier answers otherwise.
        closed = scored + "</s>" * (turn == learned[-1] and length < len(ids))
        assert closed.endswith(tuple(stops)) or (scored.endswith("<|end|>") and "<|return|>" in stops)
        assert not any(stop in scored[:-1] for stop in stops)
        prompt = their_text(theirs, messages[:turn], tools, add_generation_prompt=True) or ""
        check_start(prompt, words_of(messages[turn - 1])[-1], text, start)
    return True


def check_start(prompt, last_word, text, start):
    """Checks that scoring starts where the text departs from decoding's prompt, give or take one tag and spaces."""
    prompt, before = prompt[prompt.rfind(last_word) :], text.rfind(last_word, 0, start)
    if "zq" not in prompt[2:]:  # Some templates move the tools to the last question.
        shared, unscored = os.path.commonprefix([prompt, text[before:]]), text[before:start]  # noqa: RUF071
        assert re.fullmatch(r"\s*(<[^>]*|<think>\s*)?", shared.removeprefix(unscored.rstrip())) or (
            unscored == f"{shared}/think>"  # DeepSeek V4's prompt for an earlier answer ends in </think>.
        )


def test_each_template_gives_transformers_ids_and_the_right_mask_or_a_true_refusal(monkeypatch):
    """With `pytest -s`, this prints the table in docs/chats.md."""
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FixedClock)
    templates = shipped_templates()
    accepted, faults = collections.Counter(), []
    for name, template in templates.items():
        folder = stand_in(name, template)
        ours, theirs = tokenizers.load(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        for kind, messages in CONVERSATIONS.items():
            try:
                accepted[kind] += check(ours, theirs, messages, TOOLS if "call" in kind else None)
            except AssertionError as error:
                faults.append(f"{name}, with {kind}: {error}")
    for kind in CONVERSATIONS:
        print(f"| {kind} | {accepted[kind]} | {len(templates) - accepted[kind]} |")
    assert not faults, "\n".join(fault.replace("\n", " ")[:300] for fault in faults)
    assert accepted["two answers"] == len(templates) > 20
