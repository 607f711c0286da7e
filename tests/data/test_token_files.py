"""The files of token ids that other trainers write."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
from data_files import text_input, tokens_of, word_tokenizer, write

from rebec import ConfigError
from support import command, small_flags

SENTENCE = [464, 20013, 1625, 287, 379, 19613, 13, 50256]
IDS = np.tile(SENTENCE, 100)
WIDE_IDS = [79632, 3371, 2347, 6023, 96760, 7, 4262, 20016, 3934] * 50


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<iii", magic, version, len(ids)).ljust(1024, b"\0") + np.asarray(ids, dtype).tobytes()


def megatron(stem, ids, lengths, bounds, code=8, dtype="<u2"):
    pointers = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, code, len(lengths), len(bounds))
    arrays = np.array(lengths, "<i4"), pointers.astype("<i8"), np.array(bounds, "<i8")
    write(f"{stem}.idx", header + b"".join(array.tobytes() for array in arrays))
    return write(f"{stem}.bin", np.asarray(ids, dtype).tobytes())


def lengths_of(paths, **fields):
    return np.diff(text_input(paths, **fields).dataset.corpora[0].offsets()).tolist()


def test_the_files_of_llmc_dolma_and_nanogpt_give_their_documents():
    words = [f"w{n}" for n in range(50_256)]
    vocab = {word: index for index, word in enumerate([*words, "<|endoftext|>"])}
    model = {"type": "WordLevel", "vocab": vocab, "unk_token": "w0"}
    tokenizer = word_tokenizer("tokenizer.json", [], added_tokens=[], model=model)
    write("dolma/part-0.npy", IDS.astype("<u2").tobytes())
    write("dolma/part-0.csv.gz", gzip.compress(b"0,8,first,source.jsonl,1\n"))
    for paths in (write("llmc.bin", llmc(IDS)), "dolma", write("train.bin", IDS.astype("<u2").tobytes())):
        assert tokens_of(paths, tokenizer=tokenizer) == IDS.tolist()
        assert lengths_of(paths, tokenizer=tokenizer) == [8] * 100


@pytest.mark.parametrize("paths", ["data", "data/text", "data/text.bin", "data/text.idx", "data/*"])
def test_megatron_s_index_gives_the_documents(paths):
    megatron("data/text", IDS, [8] * 100, range(101))
    assert tokens_of(paths) == IDS.tolist()
    assert lengths_of(paths) == [8] * 100


def test_megatron_s_sentences_are_joined_into_their_documents():
    file = megatron("a", WIDE_IDS[:9], [2, 3, 4], [0, 2, 3], code=4, dtype="<i4")
    assert (tokens_of(file), lengths_of(file)) == (WIDE_IDS[:9], [5, 4])


def test_a_file_that_does_not_match_its_header_or_index_is_refused():
    file = megatron("a", IDS, [8] * 100, range(101))
    with pytest.raises(ConfigError, match=r"a\.idx does not match a\.bin"):
        tokens_of(write(file, Path(file).read_bytes()[:-16]))
    with pytest.raises(ConfigError, match=r"does not hold the 800 ids that its llm\.c header counts"):
        tokens_of(write("b.bin", llmc(IDS)[:-2]))


def test_ids_have_32_bits_if_the_header_the_name_or_the_knob_says_so():
    content = np.array(WIDE_IDS, "<u4").tobytes()
    assert tokens_of(write("llama3.bin", llmc(WIDE_IDS, 20240801, 7, "<u4"))) == WIDE_IDS
    assert tokens_of(write("a.u32", content)) == WIDE_IDS
    assert tokens_of(write("a.bin", content), token_dtype="uint32") == WIDE_IDS


def test_the_content_may_refuse_a_width_and_never_chooses_one():
    with pytest.raises(ConfigError, match=r"seems to start with 32-bit ids.*TOKEN_DTYPE"):
        tokens_of(write("wide.bin", np.array(WIDE_IDS, "<u4").tobytes()))
    with pytest.raises(ConfigError, match="its ids seem to have 16 bits"):
        tokens_of(write("narrow.bin", IDS.astype("<u2").tobytes()), token_dtype="uint32")


def test_a_large_vocabulary_needs_the_width_of_a_file_with_no_header():
    flags = small_flags(write("a.bin", np.array([5, 0, 6, 0], "<u2").tobytes()), VOCAB_SIZE=70_000, EVAL_DATA="a.bin")
    refused = command("prepare", *flags)
    assert refused.status == 2 and "Set TOKEN_DTYPE='uint32' or 'uint16'" in refused.err
    for dtype, count in (("uint16", 4), ("uint32", 2)):
        assert command("prepare", *flags, f"--fdl.TOKEN_DTYPE={dtype}", "--json").json["tokens"] == count


@pytest.mark.parametrize("token_dtype", [None, "uint16", "uint32"])
def test_64_bit_ids_without_a_header_are_refused(token_dtype):
    file = write("a.bin", np.asarray(WIDE_IDS, "<i8").tobytes())
    with pytest.raises(ConfigError, match="seems to hold 64-bit ids"):
        tokens_of(file, token_dtype=token_dtype)
