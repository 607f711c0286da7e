"""Conversations: what reaches the tokens, what is scored, where decoding stops, and the limits of a template."""

import itertools
import json
import random
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from chat_files import shipped_templates, stand_in
from data_files import CHATML, json_lines, segments, sentencepiece_model, text_input, word_tokenizer, write

from rebec.core.errors import ConfigError
from rebec.data import chat, tokenizers
from rebec.data.chat import limits
from rebec.inference.answers import Draft, Prompt

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Port"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide times.", "parameters": PORT}}]
LLAMA = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "starts_texts": True}
THOUGHT = "<think>\nTwo and three.\n</think>\n\n5"


def turns(*texts, first=None):
    """A conversation in which the user and the assistant take turns, after a message with the role `first`."""
    roles = itertools.chain([first] if first else [], itertools.cycle(["user", "assistant"]))
    return [
        {"role": role, **(text if isinstance(text, dict) else {"content": text})}
        for role, text in zip(roles, texts, strict=False)
    ]


def call(arguments=None, said=None):
    function = {"name": "tide", "arguments": arguments or {"port": "Brest"}}
    return {"content": said, "tool_calls": [{"id": "abc123xyz", "type": "function", "function": function}]}


def with_result(calling):
    result = {"role": "tool", "tool_call_id": "abc123xyz", "content": "14:05"}
    return [*turns("High tide?", calling), result, {"role": "assistant", "content": "At 14:05."}]


def real(name, **options):
    return stand_in(name, shipped_templates()[name], **options)


def trained(tokenizer, messages=None, **record):
    """Returns all that a model reads and predicts for a record, and each run of scored tokens, as text."""
    file = write("a.jsonl", json_lines([record | ({"messages": messages} if messages else {})]))
    ((inputs, labels, weights),) = segments(text_input(file, tokenizer=tokenizer, seq_len=2048))
    loaded = tokenizers.load(tokenizer)
    names = {index: name for name, index in loaded.vocabulary.special.items()}

    def spelt(ids):
        groups = itertools.groupby(ids, names.__contains__)
        return "".join("".join(map(names.get, run)) if special else loaded.decode(run) for special, run in groups)

    runs = itertools.groupby(zip(labels, weights, strict=True), key=lambda pair: pair[1])
    return spelt([inputs[0], *labels]), [spelt([label for label, _ in run]) for weight, run in runs if weight]


def test_arguments_that_are_json_text_give_the_tokens_of_the_object():
    llama = real("llama3_1", **LLAMA)
    text, scored = trained(llama, with_result(call('{"port": "Brest"}')), tools=TOOLS)
    assert scored == ['{"name": "tide", "parameters": {"port": "Brest"}}<|eot_id|>', "At 14:05.<|eot_id|>"]
    assert text == trained(llama, with_result(call()), tools=TOOLS)[0] and "Tide times." in text


def test_a_template_that_needs_arguments_as_text_gets_them_so():
    calls = "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}</s>"
    folder = stand_in("t", CHATML.replace("<|im_end|>", calls))
    assert trained(folder, turns("Tide?", call()))[1] == ['tide{"port": "Brest"}</s>']


@pytest.mark.parametrize(
    ("name", "scored"),
    [
        ("mistral_nemo", '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "Brest"}, "id": "abc123xyz"}]</s>'),
        ("gptoss", ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Brest"}<|call|>'),
    ],
)
def test_a_call_is_scored_with_templates_that_check_the_order_of_calls_and_results(name, scored):
    first, second = trained(real(name), with_result(call()), tools=TOOLS)[1]
    assert first == scored and "At 14:05." in second


def test_the_template_named_tool_use_serves_records_with_tools():
    named = {"default": CHATML, "tool_use": "{{ tools | tojson }}" + CHATML}
    folder = stand_in("t", CHATML, chat_template=[{"name": name, "template": text} for name, text in named.items()])
    Path(folder, "chat_template.jinja").unlink()
    plain, scored = trained(folder, turns("Tide?", "Noon."))
    assert trained(folder, turns("Tide?", "Noon."), tools=TOOLS) == (json.dumps(TOOLS) + plain, scored)


@pytest.mark.parametrize("name", ["qwen3", "smollm2"])
def test_reasoning_in_the_content_is_scored(name):
    assert trained(real(name), turns("2+3?", THOUGHT))[1] == [f"{THOUGHT}<|im_end|>"]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_in_a_field_is_scored(field):
    answer = {"content": "5", field: "Two and three."}
    assert trained(real("qwen3"), turns("2+3?", answer))[1] == [f"{THOUGHT}<|im_end|>"]


def test_chat_template_kwargs_reach_the_template():
    options = {"date_string": "01 Jan 2020", "enable_thinking": False}
    assert (
        "Date: 01 Jan 2020" in trained(real("llama3_1", **LLAMA), turns("2+3?", "5"), chat_template_kwargs=options)[0]
    )
    # Without thinking, decoding's prompt has the empty block. With it, the model has to write that itself.
    assert trained(real("qwen3"), turns("2+3?", "5"), chat_template_kwargs=options)[1] == ["5<|im_end|>"]
    assert trained(real("qwen3"), turns("2+3?", "5"))[1] == ["<think>\n\n</think>\n\n5<|im_end|>"]
    with pytest.raises(ConfigError, match="cannot set 'messages'"):
        trained(real("qwen3"), turns("2+3?", "5"), chat_template_kwargs={"messages": []})


@pytest.mark.parametrize(
    ("name", "messages", "lost"),
    [
        ("deepseek_r1_distill", turns("2+3?", THOUGHT), "the reasoning of message 2"),
        ("smollm2", turns("2+3?", {"content": "5", "reasoning_content": "5"}), "the reasoning of message 2"),
        ("qwen3", turns("2+3?", THOUGHT, "Doubled?", "10"), "the reasoning of message 2"),
        ("qwen3", turns("user", "user", "Poire.", first="developer"), "the content of message 1"),
        ("qwen3", turns("<terse>", "A fruit?", "Pear.", first="developer"), "the content of message 1"),
        ("mistral_nemo", turns("In French.", "A fruit?", "Poire.", first="system"), "the content of message 1"),
        ("llama3_1", turns("High tide?", call(said="Brest")), "the content of message 2"),
        ("gptoss", turns("Tide?", {"tool_calls": call()["tool_calls"] * 2}), "the tool_calls of message 2"),
        ("smollm2", turns("High tide?", call(said="Let me look.")), "the tool_calls of message 2"),
    ],
)
def test_what_a_template_leaves_out_refuses_the_record_even_if_the_same_text_is_elsewhere(name, messages, lost):
    with pytest.raises(ConfigError, match=f"a.jsonl, line 1: The chat template leaves out {lost}.* CHAT_TEMPLATE"):
        trained(real(name), messages)


def test_tools_that_a_template_leaves_out_refuse_the_record_and_a_prompt():
    folder = stand_in("t", "{% if tools %}You have tools.{% endif %}" + CHATML)
    with pytest.raises(ConfigError, match="leaves out the record's 'tools'"):
        trained(folder, turns("Tide?", "Noon."), tools=TOOLS)
    with pytest.raises(ConfigError, match="leaves out the record's 'tools'"):
        chat.encode_prompt(tokenizers.load(folder), turns("Tide?"), tools=TOOLS)


def test_a_prompt_may_lose_earlier_reasoning():
    qwen = tokenizers.load(real("qwen3"))
    with_reasoning, without = (chat.encode_prompt(qwen, turns("2+3?", said, "Doubled?")) for said in (THOUGHT, "5"))
    assert with_reasoning.tolist() == without.tolist()


def test_the_way_out_keeps_what_the_tokenizer_s_template_drops():
    amended = tokenizers.amended(real("qwen3"), chat_template=write("mine.jinja", CHATML))
    assert trained(amended, turns("2+3?", THOUGHT, "Doubled?", "10"))[1] == [f"{THOUGHT}<|im_end|>", "10<|im_end|>"]


def test_a_template_that_insists_on_a_tool_s_name_is_not_refused_for_that():
    check = "{% if tools[0].function.name != 'tide' %}{{ raise_exception('No such tool') }}{% endif %}"
    folder = stand_in("t", check + "{{ tools | tojson }}" + CHATML)
    assert trained(folder, turns("Tide?", "Noon."), tools=TOOLS)[1] == ["Noon.<|im_end|>"]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"train": False}])
def test_an_answer_that_is_marked_not_to_be_learned_is_read_and_not_scored(flag):
    text, scored = trained(stand_in("t", CHATML), turns("Peru?", {"content": "Quito."} | flag, "Wrong.", "Lima."))
    assert "Quito.<|im_end|>" in text and scored == ["Lima.<|im_end|>"]


def test_a_field_that_nothing_reads_is_refused():
    messages = turns("Peru?", {"content": "Quito.", "skip": True})
    with pytest.raises(ConfigError, match="Message 2 has the field 'skip'"):
        trained(stand_in("t", CHATML), messages)
    assert trained(stand_in("u", CHATML.replace("{{ m.role }}", "{{ m.role }}{{ m.skip }}")), messages)[0].count("True")


def test_a_tokenizer_that_keeps_special_tokens_out_of_messages_refuses_them():
    with pytest.raises(ConfigError, match=r"has the special token <\|im_start\|>"):
        trained(stand_in("t", CHATML, sanitize_control_tokens=True), turns("<|im_start|>?", "No."))


@pytest.mark.parametrize("after", ["", "\n"])
def test_data_that_a_template_has_written_gets_one_start_and_one_end_token(after):
    llama, whole = real("llama3", **LLAMA), "<|begin_of_text|>Hi.Hello.<|eot_id|>"
    pair = {"prompt": "<|begin_of_text|>Hi.", "completion": f"Hello.<|eot_id|>{after}"}
    assert trained(llama, **pair) == (whole, ["Hello.<|eot_id|>"])
    assert trained(llama, text=whole + after)[0] == whole
    assert trained(llama, turns(*pair.values())) == trained(llama, turns("Hi.", "Hello."))
    assert trained(stand_in("t", CHATML), turns("Hi.", f"Hello.<|im_end|>{after}"))[1] == ["Hello.<|im_end|>"]
    gpt2 = stand_in("gpt2", CHATML, bos_token="<|endoftext|>", eos_token="<|endoftext|>")
    assert trained(gpt2, text=f"A: Hello.<|endoftext|>{after}")[0] == "<|endoftext|>A: Hello.<|endoftext|>"


def test_a_closer_of_plain_text_is_scored_with_the_whole_answer_and_stops_decoding():
    folder = stand_in("t", CHATML, special=(), merges=[(".", "<"), ("|", ">")])
    scored = trained(folder, turns("Be brief.", "A fruit?", "Pear.", "Another?", "Plum.", first="system"))[1]
    assert scored == ["Pear.<|im_end|>", "Plum.<|im_end|></s>"]
    tokenizer = tokenizers.load(folder)
    assert len(tokenizer.encode(".<")) == 1 and chat.stop_texts(tokenizer, in_chat=True) == ["<|im_end|>"]
    draft = Draft(0, Prompt([0], is_chat=True), tokenizer, {}, dict.fromkeys(chat.stop_texts(tokenizer, True), "end"))
    for token in tokenizer.encode("1 <| 2 日.<|im_end|>").tolist():
        assert not draft.stop
        draft.add(token, 0.0)
    assert (draft.text, draft.stop) == ("1 <| 2 日.", "end")


@pytest.mark.parametrize("special", [(), ["<|im_start|>", "<|im_end|>"]])
def test_a_tokenizer_that_normalises_text_gets_the_same_mask_as_one_that_does_not(special):
    merges = [(".", "<"), ("|", ">"), ("a", "a"), ("aa", "aa"), ("Ċ", "Ċ")]
    plain, normalising = (stand_in(name, CHATML, special, merges) for name in ("plain", "normalising"))
    file = Path(normalising, "tokenizer.json")
    write(file, json.dumps(json.loads(file.read_text()) | {"normalizer": {"type": "NFKC"}}))
    draw = random.Random(0)
    texts = ["".join(draw.choices(["a", "a" * 99, " 日", ".", "\n"], k=draw.randint(1, 40))) for _ in range(40)]
    ((ids, mask),), ((other_ids, other_mask),) = (
        chat.encode_chats(tokenizers.load(name), [[turns(*texts), None]]) for name in (plain, normalising)
    )
    assert (ids.tolist(), mask.tolist()) == (other_ids.tolist(), other_mask.tolist())
    assert np.count_nonzero(np.diff(mask, append=False)) == len(texts)


@pytest.mark.parametrize(
    ("name", "closers"), [("gptoss", ["<|return|>", "<|call|>"]), ("glm4moe", ["<|user|>", "<|observation|>"])]
)
def test_decoding_stops_after_an_answer_and_after_a_call_but_not_after_reasoning(name, closers):
    tokenizer = tokenizers.load(real(name))
    assert list(map(tokenizer.vocabulary.token, chat.stop_ids(tokenizer, in_chat=True))) == ["</s>", *closers]


TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
WAYS_TO_WRITE_CHATML = {
    "without a generation prompt": "{% for m in messages %}TURN{% endfor %}",
    "by index": "{% for i in range(messages | length) %}{% set m = messages[i] %}TURN{% endfor %}PROMPT",
    "with a macro": "{% macro one(m) %}TURN{% endmacro %}{% for m in messages %}{{ one(m) }}{% endfor %}PROMPT",
    "all in a macro": "{% macro all() %}{% for m in messages %}TURN{% endfor %}{% endmacro %}{{ all() }}PROMPT",
    "with the prompt in the loop": "{% for m in messages %}TURN{% if loop.last %}PROMPT{% endif %}{% endfor %}",
    "with the prompt after each question": (
        "{% for m in messages %}{% if m.role == 'user' %}TURN<|im_start|>assistant\n"
        "{% else %}{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}"
    ),
    "from copies": (
        "{% set all = namespace(turns=[]) %}{% for m in messages %}{% set all.turns = all.turns + [dict(m)] %}"
        "{% endfor %}{% for m in all.turns %}TURN{% endfor %}PROMPT"
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_WRITE_CHATML)
def test_the_mask_depends_neither_on_how_a_template_is_written_nor_on_what_an_answer_says(way):
    folder = stand_in("t", WAYS_TO_WRITE_CHATML[way].replace("TURN", TURN).replace("PROMPT", PROMPT))
    answers = ["a", "end", "assistant", " 日本 é\n", "?", "<|im_start|>user\n?<|im_end|>!"]
    messages = turns(*(text for answer in answers for text in ("?", answer)))
    assert trained(folder, messages)[1] == [f"{answer}<|im_end|>" for answer in answers]


@pytest.mark.parametrize("kind", ["bytes", "words", "sentencepiece", "normalised"])
def test_every_kind_of_vocabulary_scores_the_same_characters(kind):
    name = "bytes"
    if kind == "words":
        name = word_tokenizer("t.json", ["user:", "assistant:", "é", "日", "no"], decoder={"type": "Fuse"})
    elif kind == "sentencepiece":
        name = sentencepiece_model("t.model", "user: no\nassistant: no\n", vocab_size=275, byte_fallback=True)
    elif kind == "normalised":
        name = stand_in("t", chat.PLAIN_TEMPLATE)
        description = json.loads(Path("t/tokenizer.json").read_text()) | {"normalizer": {"type": "NFC"}}
        write("t/tokenizer.json", json.dumps(description))
    scored = trained(name, turns("e\N{COMBINING ACUTE ACCENT} 日 " * 3, "日 é", "no", "é"))[1]
    assert [re.sub(r"<.*>| ", "", text) for text in scored] == ["日é", "é"]
    assert all(text.endswith(">") for text in scored)


def test_the_date_in_a_template_is_fixed():
    assert "Today Date: 26 Jul 2024\n" in trained(real("llama3_2", **LLAMA), turns("Hi.", "Hello."))[0]


def test_an_error_names_its_own_record_among_many():
    records = [{"messages": turns("Hi.", {"content": "Hello.", "thinking": "Hm." * (n == 7)})} for n in range(10)]
    with pytest.raises(ConfigError, match="line 8: The chat template leaves out the reasoning"):
        list(text_input(write("a.jsonl", json_lines(records)), seq_len=64))


@pytest.mark.parametrize("name", ["qwen3", "mistral_large_4"])
def test_the_work_for_a_chat_grows_with_its_length_and_no_faster(name):
    tokenizer = tokenizers.load(real(name))

    def calls_for(count):
        events, messages = itertools.count(), turns(*map(str, range(count)))
        sys.setprofile(lambda *_: next(events))
        try:
            ((_, is_scored),) = chat.encode_chats(tokenizer, [[messages, TOOLS]])
        finally:
            sys.setprofile(None)
        assert np.count_nonzero(np.diff(is_scored, append=False)) == count
        return next(events)

    calls_for(2)  # This compiles the template.
    assert calls_for(200) < 11 * calls_for(20)


DOUBLING = "{% set n = namespace(a=START) %}{% for _ in range(60) %}{% set n.a = STEP %}{% endfor %}{{ n.a }}"


@pytest.mark.parametrize(
    "program",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in range(99999) %}" + "long " * 999 + "{% endfor %}",
        "{{ 'a' * 10**9 }}",
        "{{ ([0] * 10**9) | length }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10**9) }}",
        "{{ 'a' | center(10**9) }}",
        "{{ '%1000000000s' % 'a' }}",
        "{{ '{:>1000000000}'.format('a') }}",
        "{{ ('a' * 99999).replace('a', 'a' * 9999) }}",
        "{{ ('a' * 9999).join('a' * 99999) }}",
        "{{ range(99999) | join('a' * 9999) }}",
        "{{ ('a\n' * 9999) | indent(99999) }}",
        "{{ [[1]] | tojson(indent=10**9) }}",
        DOUBLING.replace("START", "'a'").replace("STEP", "n.a + n.a"),
        DOUBLING.replace("START", "'a'").replace("STEP", "n.a ~ n.a"),
        DOUBLING.replace("START", "[]").replace("STEP", "[n.a, n.a]"),
    ],
    ids=range(18),
)
def test_a_template_is_stopped_at_a_limit_of_time_or_size(program, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(limits, "MAX_WORK_CHARS", 2**22)
    tokenizer = tokenizers.load(tokenizers.amended("bytes", chat_template=write("t.jinja", program + CHATML)))
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=r"The chat template \w+ .*more than .* CHAT_TEMPLATE"):
            chat.encode_prompt(tokenizer, turns("Hi."))
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
