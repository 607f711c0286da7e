"""Records in tables, JSON arrays and Arrow files, as people and their programs save them."""

import csv
import gzip
import io
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import ids, json_lines, text_input, tokens_of, write

from rebec import ConfigError
from rebec.data import files, records
from rebec.data.records import json_files
from rebec.data.records.text_files import zstd
from support import ROOT

REVIEWS = [
    {"text": "Dull, and slow; avoid.", "label": "bad"},
    {"text": 'A "café"\non two lines', "label": "good"},
    {"text": " NA", "label": "007"},
]


def table(delimiter=",", header=("text", "label"), **options):
    writer = csv.writer(stream := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options)
    writer.writerows([header, *(review.values() for review in REVIEWS)])
    return stream.getvalue()


def arrow(rows, new_writer=pa.ipc.new_stream, compression=None):
    content = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with new_writer(stream := io.BytesIO(), content.schema, options=options) as writer:
        writer.write_table(content)
    return stream.getvalue()


def read(file, wanted=("text", "label")):
    return [{name: record.fields[name] for name in wanted} for record in records.read(Path(file), wanted)]


SAVED = {
    "clean.csv": table(),
    "excel.CSV": "\ufeff" + table(";").replace("\n", "\r\n"),
    "old_mac.csv": table().replace("\n", "\r"),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=;\n" + table(";"),
    "title.csv": "Film reviews, March;\nExported on Monday;\n;\n" + table(";"),
    "title_is_a_field.csv": "Text,\n\n" + table(),
    "title_is_another_field.csv": "Label;\n;\n" + table(";"),
    "jq.json": "".join(json.dumps(review, indent=2) + "\r\n" for review in REVIEWS),
    "empty_rows.csv": table().replace("bad\n", "bad\n\n,\n , \n") + ",\n",
    "empty_columns.csv": table().replace("label\n", "label,,\n").replace("bad\n", "bad,,\n"),
    "capitals.csv": table(header=(" Text", "LABEL ")),
    "packed.csv.gz": gzip.compress(table().encode()),
    "array.json": json.dumps(REVIEWS),
    "indented.json": "\ufeff\n" + json.dumps(REVIEWS, indent=2, ensure_ascii=False).replace("\n", "\r\n"),
    "array.json.gz": gzip.compress(json.dumps(REVIEWS).encode()),
    "stream.arrow": arrow(REVIEWS),
    "polars.arrow": arrow(pa.Table.from_pylist(REVIEWS, pa.schema(dict.fromkeys(REVIEWS[0], pa.string_view())))),
    "packed.feather": arrow(REVIEWS, pa.ipc.new_file, "zstd"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_records_gives_the_same_records(name):
    assert read(write(name, SAVED[name])) == REVIEWS


@pytest.mark.parametrize(
    "content", ["Text;\n;\nid;text\n1;Fine\n", "Output,,\nOf Monday,,\nid,text,\n1,Fine,\n", "Text\n\ntext\nFine\n"]
)
def test_a_title_that_is_the_name_of_a_field_is_not_the_header(content):
    assert tokens_of(write("a.csv", content)) == ids("Fine")


def test_the_quotes_of_a_tsv_file_without_quoting_are_text():
    texts = ['"Dull," she said.', '"Slow', "Fine.", 'A 12"', '"Good."']
    content = "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert tokens_of(write("a.tsv", content)) == ids(*texts)
    assert tokens_of(write("excel.tsv", 'id\ttext\n1\t"A 12"""\n')) == ids('A 12"')


def test_the_texts_of_a_table_are_trained_on():
    assert tokens_of(write("a.csv", table(";"))) == ids(*(review["text"] for review in REVIEWS))
    assert tokens_of(write("b.csv", "Id, Review Text\n1, Fine\n"), text_field="review_text") == ids("Fine")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Dull.,bad\nFine.,good\n", "has no header with the column 'text'"),
        ("txt,stars\nDull.,1\n", "has no header with the column 'text'. Did you mean txt"),
        ("text,label\nDull, slow,bad\n", "line 2 ends at column 3, and the header at 2"),
        ("text,label\nDull.,bad\nSource: a survey\n", "line 3 ends at column 1"),
        ('text,label\n"Dull,bad\nFine.,good\n', "line 2 has a quote that does not close"),
        ('text\tid\n"Dull\t1\nSlow\t2\n12"\t3\n', "has a quote that closes on a later line"),
        ("text,Text\na,b\n", "line 1 has 2 columns called 'text'"),
        ("text\ncafé\n".encode("cp1252"), "line 2 is not UTF-8"),
        ("text\ta\n".encode("utf-16"), "line 1 is not UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(content, message):
    with pytest.raises(ConfigError, match=f"a.csv,? {message}"):
        read(write("a.csv", content), ["text"])


def test_an_array_reads_the_same_wherever_its_blocks_end(monkeypatch):
    rows = [{"text": 'é "]}, \\😀', "label": [-1.5e-30, None, False, {"a": float("-inf")}]}] * 3
    file = write("a.json", json.dumps(rows, indent=1))
    for size in range(1, 140):
        monkeypatch.setattr(json_files, "_BLOCK_CHARS", size)
        assert read(file) == rows


def test_an_array_gives_its_first_record_before_the_rest_is_read():
    with open(write("a.json", '[{"text": "a"},'), "ab") as file:
        file.truncate(2**40)  # This takes no room on the disk.
    assert next(records.read(Path("a.json"), ["text"])).fields == {"text": "a"}


def test_missing_texts_are_left_out_and_counted():
    rows = [{"text": "a"}, {"text": None}, {"text": " "}]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    write("a.jsonl", json_lines(rows))
    write("pandas.jsonl", json_lines(rows).replace("null", "NaN"))
    write("a.csv", "id,text\n1,a\n2,\n3, \n")
    for file in ("a.parquet", "a.jsonl", "pandas.jsonl", "a.csv"):
        assert tokens_of(file) == ids("a")
        assert text_input(file).dataset.corpora[0].left_out == {"text is missing": 1, "the text is blank": 1}


def test_zstd_with_the_longest_window_is_read():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    content = packer.compress(b'{"text": "a"}') + packer.flush()
    with pytest.raises(zstd.ZstdError, match="too much memory"):
        zstd.decompress(content)
    assert tokens_of(write("a.jsonl.zst", content)) == ids("a")


def test_json_values_in_parquet_are_read_as_json():
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "weight": 0}]
    schema = {"type": "object", "properties": {"port": {"default": None}}}

    def as_json(values):
        return pa.array(map(json.dumps, values), pa.json_())

    tools = pa.StructArray.from_arrays([pa.array(["tide"]), as_json([schema])], ["name", "parameters"])
    columns = {"messages": pa.ListArray.from_arrays([0, 2], as_json(chat))}
    pq.write_table(pa.table(columns | {"tools": pa.ListArray.from_arrays([0, 1], tools)}), "a.parquet")
    expected = {"messages": chat, "tools": [{"name": "tide", "parameters": schema}]}
    assert read("a.parquet", ("messages", "tools")) == [expected]


@pytest.mark.slow
def test_what_datasets_saves_is_read_with_its_class_names():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["bad", "good"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, 1]}, features)
    dataset.to_parquet("a.parquet")
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk("saved", num_shards={"train": 2})
    datasets.load_from_disk("saved/train").map(lambda row: {"text": "mapped"})  # This leaves a file among the shards.
    assert tokens_of("saved/train") == tokens_of("a.parquet") == ids("a", "b", "c")
    found = files.find(["saved/train", "a.parquet"])
    assert [records.class_names(file, "label") for file in found] == [["bad", "good"]] * 3
    with pytest.raises(ConfigError, match=r"holds the splits of a dataset \(train, test\).*saved/train"):
        tokens_of("saved")
    found[1].unlink()
    with pytest.raises(ConfigError, match=r"00001-of-00002\.arrow is missing"):
        tokens_of("saved/train")


UNDER_A_CAP = """
import pathlib, resource, sys
import pyarrow.parquet
from rebec import ConfigError
from rebec.data import records

in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (in_use + 2**29, in_use + 2**29))
for name in sys.argv[1:]:
    try:
        print(sum(len(record.fields["text"]) for record in records.read(pathlib.Path(name), ["text"])))
    except ConfigError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory needs Linux.")
def test_files_that_unpack_to_gigabytes_are_read_or_refused_within_half_of_one():
    text = "a" * 2**24
    same = pa.DictionaryArray.from_arrays([0] * 64, [text])
    pq.write_table(pa.table({"text": same}), "same.parquet", store_schema=False, dictionary_pagesize_limit=2**30)
    write("same.arrow", arrow(pa.table({"text": pa.DictionaryArray.from_arrays([0] * 1024, [text[: 2**20]])})))
    plain = pa.table({"text": pa.chunked_array([pa.array([text])] * 24)})
    pq.write_table(plain, "plain.parquet", use_dictionary=False, write_batch_size=1)
    write("packed.arrow", arrow(pa.table({"text": [text * 17]}), compression="zstd"))
    nulls = pa.ListArray.from_arrays([0, 2**30], pa.nulls(2**30))
    write("nulls.arrow", arrow(pa.table({"text": nulls})))
    objects = '{"text": "a", "unused": [' + "{}," * 22_000_000 + "{}]}"
    write("objects.jsonl", objects)
    write("objects.json", f"[{objects}]")
    write("cells.csv", "text\na" + "," * 60_000_000)
    write("commas.jsonl", json.dumps({"text": "," * 2**23}))
    expected = {
        "same.parquet": str(2**30),
        "same.arrow": str(2**30),
        "plain.parquet": "over the limit for what is unpacked at once",
        "packed.arrow": "over the limit for what is unpacked at once",
        "nulls.arrow": "row 1 is over the limit of 4,194,304 values",
        "objects.jsonl": "line 1 is over the limit of 4,194,304 values",
        "objects.json": "record 1 is over the limit of 4,194,304 values",
        "cells.csv": "line 2 is over the limit of 4,194,304 values",
        "commas.jsonl": str(2**23),
    }
    paths = [Path(name).absolute() for name in expected]
    result = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, outcome in zip(result.stdout.splitlines(), expected.values(), strict=True):
        assert outcome in line
