import bz2
import gzip
import io
import json
import lzma
import os
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_files import ids, json_lines, segments, text_input, tokens_of, word_tokenizer, write

from rebec import ConfigError
from rebec.data import documents, tokenizers
from rebec.data.records.record import MAX_CHARS
from rebec.data.records.text_files import zstd

TEXTS = ["é one\u2028\n", "two"]
LINES = json_lines({"id": 7, "text": text} for text in TEXTS).encode()
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "name": "bot"}]


def parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), stream := io.BytesIO(), row_group_size=1)
    return stream.getvalue()


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def by_name(cases):
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


@by_name(
    [
        ("a.txt", "\ufeffé one\n\ntwo\n"),
        ("A.TXT", "é one\r\n\r\ntwo\r\n"),
        ("my files [1]/a b.txt", "é one\r\rtwo\r"),
        ("a.txt.gz", gzip.compress("é one\n\ntwo\n".encode())),
    ]
)
def test_text_as_people_save_it_gives_the_same_tokens(case):
    assert tokens_of(write(*case)) == ids("é one\n\ntwo\n")


@by_name(
    [
        ("a.jsonl", LINES),
        ("windows.JSONL", b"\xef\xbb\xbf" + LINES.replace(b"}\n", b"} \r\n\r\n").rstrip()),
        ("a.ndjson", LINES),
        ("a.jsonl.xz", lzma.compress(LINES)),
        ("c4.json.gz", gzip.compress(LINES)),
        ("frames.jsonl.ZST", zstd.compress(LINES[:20]) + zstd.compress(LINES[20:])),
        ("a.parquet", parquet([{"id": 7, "text": text} for text in TEXTS])),
    ]
)
def test_records_in_any_format_give_the_same_tokens(case):
    assert tokens_of(write(*case)) == ids(*TEXTS)


def test_examples_read_the_same_from_parquet():
    rows = [
        {"messages": CHAT, "prompt": None, "completion": None},
        {"messages": None, "prompt": "a", "completion": "b"},
    ]
    assert tokens_of(write("a.parquet", parquet(rows))) == tokens_of(write("a.jsonl", json_lines(rows)))


def test_an_example_wins_over_a_text_beside_it_unless_the_text_field_is_chosen():
    file = write("a.jsonl", json_lines([{"text": "t", "body": "b", "prompt": "p", "completion": "c"}]))
    assert tokens_of(file) == ids("", "pc")
    assert tokens_of(file, text_field="body") == ids("b")
    assert tokens_of(write("b.jsonl", json_lines([{"text": "t", "prompt": "p"}]))) == ids("t")


def test_folders_globs_and_lists():
    for name in ("d/b.txt", "d/a.md", "d/sub/c.txt", "d/.hidden", "d/.git/config"):
        write(name, name)
    assert tokens_of("d") == ids("d/a.md", "d/b.txt", "d/sub/c.txt")
    assert tokens_of("d/**/*.txt") == ids("d/b.txt", "d/sub/c.txt")
    assert tokens_of(["d/b.txt", "d/*.*"]) == ids("d/b.txt", "d/a.md")


def test_links_give_each_file_once():
    write("outside.txt", "no"), write("more/c.txt", "c"), write("d/a.txt", "a"), write("d/sub/b.txt", "b")
    for link, target in {"d/sub/up": "..", "d/up": "..", "d/again.txt": "a.txt", "d/z": "../more"}.items():
        os.symlink(target, link)
    os.link("d/sub/b.txt", "d/sub/hard.txt")
    for paths in ("d", "d/**", "d/**/*.txt", os.path.abspath("d/**/*.txt")):
        assert tokens_of(paths) == ids("a", "b", "c")


@pytest.mark.parametrize("paths", ["d", "d/**/*.txt", "d/*/*.txt"])
def test_a_broken_link_or_a_folder_that_cannot_be_read_is_refused(paths, monkeypatch):
    write("d/one/a.txt", "a"), write("d/two/b.txt", "b")
    os.symlink("gone.txt", "d/one/c.txt")
    with pytest.raises(ConfigError, match=r"d/one/c\.txt cannot be read: No such file"):
        tokens_of(paths)
    os.remove("d/one/c.txt")

    def listdir(folder, real=os.listdir):  # Permissions do not stop root, as whom tests may run.
        if folder == "d/two":
            raise PermissionError(13, "Permission denied", folder)
        return real(folder)

    monkeypatch.setattr(os, "listdir", listdir)
    with pytest.raises(ConfigError, match="d/two cannot be read: Permission denied"):
        tokens_of(paths)


@pytest.mark.parametrize(("suffix", "library"), [("xz", lzma), ("bz2", bz2), ("zst", zstd), ("gz", gzip)])
def test_several_streams_give_all_of_their_records_or_an_error(suffix, library):
    stream = library.compress(LINES)
    assert tokens_of(write(f"padded.jsonl.{suffix}", (stream + bytes(8)) * 3)) == ids(*TEXTS * 3)
    for name, second in {
        "head": b"?" + stream[1:],
        "body": stream[:20] + b"???" + stream[23:],
        "cut": stream[:9],
    }.items():
        with pytest.raises(ConfigError, match=r"cannot be read|line 3 is no JSON"):  # A stream may have no checksum.
            tokens_of(write(f"{name}.jsonl.{suffix}", stream + second + stream))


def test_a_parquet_page_that_fails_its_checksum_is_refused():
    options = {"compression": None, "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"text": ["some words"]}), stream := io.BytesIO(), **options)
    assert tokens_of(write("a.parquet", stream.getvalue())) == ids("some words")
    with pytest.raises(ConfigError, match=r"cannot be read.*checksum"):
        tokens_of(write("b.parquet", stream.getvalue().replace(b"words", b"wards")))


def test_padded_rows_are_refused_and_ids_that_merely_repeat_are_not():
    plain = np.random.default_rng(0).integers(0, 4, (50, 16))
    assert tokens_of(write("plain.npy", npy(plain))) == plain.ravel().tolist()
    is_padding = np.arange(16) > np.arange(50)[:, None] % 16
    for padding, side in [(0, 1), (0, -1), (200, 1)]:
        file = write(f"{padding}_{side}.npy", npy(np.where(is_padding, padding, plain + 3)[:, ::side]))
        with pytest.raises(ConfigError, match=f"padded with the id {padding},"):
            tokens_of(file)
    tokenizer = word_tokenizer("t.json", ["a", "b"])
    assert tokens_of(write("ends.npy", npy([[2, 0, 0, 0], [3, 2, 0, 0]])), tokenizer=tokenizer) == [2, 0, 3, 2, 0]


def test_a_long_document_is_cut_between_words():
    words = [f"w{n}" for n in range(70_000)]  # Their ids also need more than 16 bits.
    tokenizer, text = word_tokenizer("tokenizer.json", words), " ".join(words)
    for file in (write("a.txt", text), write("a.jsonl", json.dumps({"text": text}))):
        assert tokens_of(file, tokenizer=tokenizer) == [*range(2, 70_002), 0]
    assert tokens_of(write("b.txt", "語" * 70_000)) == ids("語" * 70_000)


@by_name(
    [
        ("flat.bin", np.arange(70_000).astype("<u2").tobytes(), [70_000]),
        ("big_endian.npy", npy((np.arange(70_000) % 2**16).astype(">i8")), [70_000]),
        ("rows.NPY", npy(np.asfortranarray(np.arange(70_000).astype(np.uint16).reshape(2, -1))), [35_000, 70_000]),
    ]
)
def test_arrays_of_ids_are_taken_as_they_are(case):
    name, content, ends = case
    assert tokens_of(write(name, content)) == [n % 2**16 for n in range(70_000)]
    assert text_input(name).dataset.corpora[0].offsets().tolist() == [0, *ends]


def test_a_named_tokenizer_s_end_token_ends_the_documents_of_an_array():
    source = text_input(write("a.npy", npy([2, 3, 0, 3, 0, 2])), tokenizer=word_tokenizer("t.json", ["a", "b"]))
    assert [labels for _, labels, _ in segments(source)] == [[2, 3, 0], [3, 0], [2]]


def test_an_id_beyond_the_model_s_vocabulary_is_refused_with_its_file():
    source = text_input([write("a.txt", "text"), write("b.npy", npy([3, 70_000])), write("c.npy", npy([3]))])
    source.dataset.id_limit = 70_000
    with pytest.raises(ConfigError, match=r"b.npy holds the id 70000.*VOCAB_SIZE=70001"):
        source.get_next()


@by_name(
    [
        ("empty.txt", "", "is empty"),
        ("blank.txt", "\ufeff \r\n", "is empty"),
        ("blank.jsonl", '{"text": ""}\n\n', "is empty"),
        ("empty.bin", "", "is empty"),
        ("latin.txt", "one\ncafé".encode("latin-1"), "line 2 is not UTF-8"),
        ("late.txt.xz", lzma.compress(("a\r\n" * 99_999 + "é\n").encode("cp1252")), "line 100000 is not UTF-8"),
        ("wide.txt", "text".encode("utf-16"), "line 1 is not UTF-8. Save it as UTF-8"),
        ("unmarked.txt", "text".encode("utf-16-le"), "line 1 holds a NUL byte, so it is not text. Save it as UTF-8"),
        ("table.xlsx", "PK", "is a spreadsheet"),
        ("shard_00.gz", gzip.compress(LINES), "starts with a JSON record"),
        ("array", '[{"text": "a"}]', "starts with a JSON record"),
        ("wide.jsonl", LINES.decode().encode("utf-16"), "line 1 is not UTF-8"),
        ("unmarked.jsonl", LINES.decode().encode("utf-16-be"), "line 1 .* Save it as UTF-8"),
        ("joined.jsonl", (b"\xef\xbb\xbf" + LINES) * 2, "line 3 is no JSON record: Unexpected UTF-8 BOM"),
        ("unread.jsonl", '{"text": "a", "note": "é"}'.encode("latin-1"), "line 1 is not UTF-8"),
        ("latin.jsonl", '\n{"text": "café"}'.encode("latin-1"), "line 2 is not UTF-8"),
        ("half.jsonl", r'{"text": "\ud83d"}', "line 1: 'text' holds .* half of a character"),
        ("half_tool.jsonl", json.dumps({"messages": CHAT, "tools": ["\ud83d"]}), "line 1: the example holds"),
        ("cut.jsonl", LINES + b'{"text": "thr', "line 3 is no JSON record: Unterminated string"),
        ("cut.json", '[{"text": "a"}, {"text": "b"}', "record 3 is no JSON record: the file ends before its array"),
        ("comma.json", '[{"text": "a"},]', "has a comma after its last record"),
        ("two.json", '[{"text": "a"}]\n[{"text": "b"}]', "goes on after its JSON array ends"),
        ("strings.json", '["a"]', "record 1 is no JSON record: it is not an object"),
        ("string.jsonl", '"a"', "line 1 is no JSON record: it is not an object"),
        ("deep.jsonl", '{"a":' * 100_000, "line 1 is no JSON record"),
        ("field.jsonl", '{"Text": "a"}', "line 1 has no field 'text'. Did you mean Text"),
        ("field.parquet", parquet([{"body": "a"}]), "row 1 has no field 'text'. Its fields are: body. TEXT_FIELD"),
        ("time.parquet", parquet([{"at": pa.scalar(1, pa.timestamp("ns"))}]), "row 1 has no field 'text'"),
        ("pair.jsonl", '{"prompt": "a", "solution": "b"}', "line 1 has no field 'completion'"),
        ("number.jsonl", '{"prompt": "a", "completion": 4}', "line 1: 'completion' must be text, not 4"),
        ("chat.jsonl", '{"messages": "Hi"}', "line 1: 'messages' must be a list"),
        ("role.jsonl", json_lines([{"messages": [*CHAT, {"content": "a"}]}]), "line 1: the role of message 3"),
        ("bot.jsonl", json_lines([{"messages": [*CHAT, {"role": "Tom", "content": ""}]}]), "line 1: .* role 'Tom'"),
        ("unanswered.jsonl", json_lines([{"messages": CHAT[:1]}]), "line 1 has no message with the role 'assistant'"),
        ("endless.jsonl", json_lines([{"messages": CHAT * 501}]), "line 1 is over the limit of 1,000 messages"),
        ("mixed.jsonl", json_lines([{"messages": CHAT}, {"text": "a"}]), "line 2, one is plain text"),
        ("cut.jsonl.gz", gzip.compress(LINES)[:-9], "cannot be read"),
        ("cut.jsonl.zst", zstd.compress(LINES)[:-3], "cannot be read"),
        ("plain.jsonl.gz", LINES, "cannot be read"),
        ("cut.parquet", parquet([{"text": "a"}])[:-9], "cannot be read"),
        ("odd.bin", b"abc", "cannot be read"),
        ("wide.bin", np.arange(1, 300, dtype="<u4").tobytes(), "seems to start with 32-bit ids"),
        ("ids.bin.gz", gzip.compress(b"ab"), "is compressed"),
        ("cut.npy", npy([1, 2, 3])[:-1], "cannot be read"),
        ("objects.npy", npy(np.array([[1], [2, 3]], object)), "cannot be read"),
        ("floats.npy", npy([1.0]), "holds float64"),
        ("labels.npy", npy([5, -100]), "holds -100"),
    ]
)
def test_unusable_files_are_refused_with_their_name_and_line(case):
    name, content, message = case
    with pytest.raises(ConfigError, match=f"{name},? {message}"):
        tokens_of(write(name, content))


@pytest.mark.parametrize("as_text", [False, True])
def test_tools_that_are_nested_too_deeply_are_refused_at_any_depth(as_text):
    reader = documents.DocumentReader(tokenizers.load("bytes"))
    limit = sys.getrecursionlimit()
    for depth in (*range(limit - 150, limit + 1), 100_000):  # Near the limit, each step fails at a depth of its own.
        tools = "[" * depth + "]" * depth
        line = f'{{"messages": {json.dumps(CHAT)}, "tools": {json.dumps(tools) if as_text else tools}}}'
        with pytest.raises(ConfigError, match=r"a\.jsonl, line 1"):
            list(map(reader.encode, reader.pieces(Path(write("a.jsonl", line)))))


def test_text_and_examples_in_one_source_are_refused():
    with pytest.raises(ConfigError, match=r"a.txt and .*b.jsonl, line 1, one is plain text"):
        tokens_of([write("a.txt", "a" * 300_000), write("b.jsonl", json_lines([{"messages": CHAT}]))])


def test_a_record_over_the_limit_is_refused_before_the_rest_of_it_is_read():
    os.truncate(write("a.jsonl", LINES + b'{"text": "'), 2**40)  # Takes no room on the disk.
    with pytest.raises(ConfigError, match=f"line 3 is over the limit of {MAX_CHARS:,} characters"):
        tokens_of("a.jsonl")
    with pytest.raises(ConfigError, match="line 1 is over the limit of 8 MiB"):
        tokens_of(write("b.jsonl", json_lines([{"prompt": "a" * documents.MAX_EXAMPLE_BYTES, "completion": ""}])))
