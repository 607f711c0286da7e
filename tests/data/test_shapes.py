"""The shapes in which other trainers write an example, and the fields that say what is learned."""

import csv
import json
from pathlib import Path

import pytest
from data_files import ids, json_lines, segments, text_input, tokens_of, write

from rebec import ConfigError
from rebec.data import shapes
from rebec.data.records import Record

ASK = {"role": "user", "content": "Name a fruit."}
ANSWER = {"role": "assistant", "content": "Pear."}
WRONG = {"role": "assistant", "content": "Leek."}
PAIR = {"prompt": "1+1=", "completion": "2"}


def examples(*records, file=None):
    """The tokens of each example, and their weights."""
    source = text_input(file or write("a.jsonl", json_lines(records)), seq_len=128)
    return sorted((labels, weights) for _, labels, weights in segments(source))


def scored_text(record):
    ((labels, weights),) = examples(record)
    return bytes(label - 2 for label, weight in zip(labels, weights, strict=True) if weight and label > 1).decode()


def content(fields):
    return shapes.content_of(Record(Path("a.jsonl"), 1, fields), "text")


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SHAPES = {
    "alpaca": {"instruction": "Name a fruit.", "input": "", "output": "Pear."},
    "dolly": {"instruction": "Name a fruit.", "context": "", "response": "Pear.", "category": "open_qa"},
    "sharegpt": {"conversations": [{"from": "human", "value": "Name a fruit."}, {"from": "gpt", "value": "Pear."}]},
    "parts": {"messages": [ASK | {"content": parts("Name a ", "fruit.")}, ANSWER | {"content": parts("Pear.")}]},
    "switch": {"messages": [ASK, ANSWER], "reasoning": "off"},
    "trl": {"prompt": [ASK], "completion": [ANSWER]},
    "kto": {"prompt": [ASK], "completion": [ANSWER], "label": True},
    "capitals": {"messages": [ASK | {"role": "User"}, ANSWER | {"role": "Assistant"}]},
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_gives_the_tokens_of_the_same_chat_in_messages(name):
    record = SHAPES[name]
    with open("a.csv", "w", newline="") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells])
    assert examples(record) == examples(file="a.csv") == examples({"messages": [ASK, ANSWER]})
    assert scored_text(record) == "Pear."


def test_a_pair_may_have_a_response_and_the_parts_that_it_was_made_from():
    assert content({"prompt": "Add 1+1=", "response": "2", "input": "1+1", "context": ""}) == ("Add 1+1=", "2")


def test_a_system_prompt_has_two_names():
    system = {"role": "system", "content": "Be brief."}
    assert content(SHAPES["alpaca"] | {"system_prompt": "Be brief."}).messages == [system, ASK, ANSWER]


def test_no_part_of_an_alpaca_record_is_lost():
    record = {"system": "S", "history": [["Q", "A"]], "instruction": "Add.", "input": "1, 2", "output": "3"}
    turns = [(message["role"], message["content"]) for message in content(record).messages]
    assert turns == [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", "Add.\n\n1, 2"), ("assistant", "3")]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"train": False}, {"loss": False}, {"masked": True}], ids=str)
def test_a_turn_that_is_marked_not_to_be_learned_is_read_and_not_scored(flag):
    plain = {"messages": [ASK, WRONG, ASK, ANSWER]}
    marked = {"messages": [ASK, WRONG | flag, ASK, ANSWER]}
    assert examples(marked)[0][0] == examples(plain)[0][0]
    assert (scored_text(plain), scored_text(marked)) == ("Leek.Pear.", "Pear.")


def test_an_answer_within_a_prompt_is_not_scored():
    assert scored_text({"prompt": [ASK, WRONG, ASK], "completion": [ANSWER]}) == "Pear."


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (PAIR | {"completion": "3", "label": False}, "label is false"),
        (PAIR | {"completion": "3", "weight": 0}, "weight is 0 or false"),
        (PAIR | {"completion": None}, "completion is missing"),
        ({"messages": [ASK, ANSWER | {"content": None}]}, "an answer is missing"),
        ({"messages": [ASK, WRONG | {"weight": 0}]}, "every answer has weight 0"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "no token is scored"),
    ],
)
def test_a_record_with_nothing_to_learn_is_left_out_and_counted(record, reason):
    file = write("a.jsonl", json_lines([record, PAIR]))
    assert tokens_of(file) == ids("", "1+1=2")
    assert text_input(file).dataset.corpora[0].left_out == {reason: 1}


def test_a_table_s_flags_and_empty_cells_mean_what_they_do_in_json():
    file = write("a.csv", "Prompt;Completion;Label\n1+1=;3;FALSE\n1+1=;4;FALSCH\n1+1=;;TRUE\n1+1=;2;TRUE\n")
    assert tokens_of(file) == ids("", "1+1=2")


def test_every_form_of_a_tool_call_becomes_one_of_tool_calls():
    function = {"name": "tide", "arguments": {"port": "Brest"}}
    calls = [{"type": "function", "function": function}]
    for message in (
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "assistant", "tool_calls": json.dumps(calls)},
        {"role": "assistant", "function_call": function},
        {"from": "function_call", "value": json.dumps(function)},
    ):
        assert content({"messages": [ASK, message]}).messages[1] == ANSWER | {"content": "", "tool_calls": calls}


@pytest.mark.parametrize(
    "record",
    [
        {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1], "text": "What the ids spell"},
        {"input_ids": [0, 5, 6, 7], "labels": [0, 5, -100, 7], "attention_mask": [0, 1, 1, 1]},
    ],
)
def test_ids_are_scored_where_their_labels_say(record):
    batch = text_input(write("a.jsonl", json_lines([record]))).get_next()
    is_scored = batch.weights == 1
    assert (batch.ids[is_scored].tolist(), batch.labels[is_scored].tolist()) == ([6], [7])
    assert tokens_of("a.jsonl") == [5, 6, 7]


def test_ids_without_labels_are_documents():
    file = write("a.jsonl", json_lines([{"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, {"input_ids": [7]}]))
    assert examples(file=file) == [([5, 6], [1, 1]), ([7], [1])]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "is a preference record"),
        (PAIR | {"context": "In base 2."}, "has text in 'context', which the model would never get"),
        ({"messages": [{"role": "assistant", "content": "Yes."}], "completion": "No."}, "has text in 'completion'"),
        (PAIR | {"system_prompt": "Be brief."}, "has the field 'system_prompt'"),
        (SHAPES["alpaca"] | {"reasoning": "Leeks are not."}, "has text in 'reasoning'"),
        ({"messages": [ASK, ANSWER], "reasoning": "Leeks are not."}, "has text in 'reasoning'"),
        ({"messages": [ANSWER], "prompt": "Name a fruit."}, "has text in 'prompt'"),
        ({"messages": [ASK, ANSWER], "documents": [{"text": "Pears are fruit."}]}, "has the field 'documents'"),
        ({"messages": [ASK, {"role": "assistant", "content": None, "text": "Pear."}]}, "must be text, not null"),
        (PAIR | {"label": -1}, "has the label -1, which may mark a bad answer"),
        ({"input_ids": [5, 6, 7], "label": [-100, -100, 7]}, "has a list in 'label'"),
        ({"input_ids": [5, 6, 7], "loss_weights": [0, 0, 1]}, "has a list in 'loss_weights'"),
        (PAIR | {"weight": 0.5}, "has the weight 0.5"),
        (PAIR | {"label": 0}, "has the label 0, which may mark a bad answer"),
        (PAIR | {"loss_mask": [0, 1]}, "has the field 'loss_mask'"),
        (PAIR | {"system": "Be brief."}, "has the field 'system'"),
        ({"messages": [ASK, ANSWER], "images": ["a.png"]}, "has the field 'images'"),
        ({"messages": [ASK], "completion": "Pear."}, "has its answer in 'completion'"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "message 2 has the weight 0.5"),
        ({"messages": [ASK, ANSWER | {"weight": 1, "train": False}]}, "weight and train of message 2 disagree"),
        ({"messages": [ASK | {"train": True}, ANSWER]}, "message 1 is marked to be learned"),
        ({"messages": [ASK | {"content": [{"type": "image_url"}]}, ANSWER]}, "a part of the type 'image_url'"),
        ({"messages": [ASK, ANSWER | {"content": [{"text": "a", "train": False}]}]}, "has the field 'train'"),
        (SHAPES["sharegpt"] | {"System": "Be brief."}, "'System', which is read only as 'system'"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "shifted by one token"),
        ({"input_ids": [5, 6, 7], "labels": [7]}, "has 3 input_ids and 1 numbers in 'labels'"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "holds several packed examples"),
        ({"input_ids": [5, 6.5]}, "must be a list of whole numbers"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(record, message):
    with pytest.raises(ConfigError, match=f"a.jsonl, line 1.*{message}"):
        content(record)
