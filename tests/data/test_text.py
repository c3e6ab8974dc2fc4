import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardwise as sw
from shardwise._utils import files
from shardwise.data import corpus, documents
from tests.data.helpers import seeded

TEXT = "Café “naïve”\n\n    # costs €3.\n"


def read(folder, data, **options):
    (folder / "a.txt").write_bytes(data)
    blocks = sw.data.TextBlocks(folder / "a.txt", lambda piece: list(map(ord, piece)), 1, **options)
    return "".join(chr(block.item()) for block in blocks)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_any_byte_order_mark_and_line_ending_reads_like_clean_text(tmp_path, encoding, newline):
    data = ("\ufeff" + TEXT.replace("\n\n", "\n \n").replace("\n", newline)).encode(encoding)
    assert read(tmp_path, data) == read(tmp_path, data, encoding="cp1252") == TEXT.replace("\n\n", "\n \n")


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (TEXT.encode("cp1252"), {"encoding": "cp1252"}),
        (TEXT.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        (TEXT.encode("utf-16-be"), {"encoding": "UTF_16_BE"}),
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
        (TEXT.encode("utf-32"), {"encoding": "utf-32"}),
        (f"\ufeff{TEXT}".encode("utf-32-be"), {"encoding": "utf-32"}),
        (f"\ufeff{TEXT}".encode("utf-32-le"), {"encoding": "utf-32-le"}),
        (TEXT.encode("utf-7"), {"encoding": "utf-7"}),
        (TEXT.encode("mac_roman"), {"encoding": "mac_roman"}),
        (TEXT.replace("costs", "\ufeffcosts").encode(), {}),
        (TEXT.encode() + b"\x1a", {}),
        (TEXT.replace("é", "e\u0301").encode(), {"tidy": True}),
        (TEXT.rstrip().encode(), {"tidy": True}),
        (f"\n{TEXT}\n\n".replace("\n", " \n").encode(), {"tidy": True}),
    ],
)
def test_other_forms_read_like_clean_text(tmp_path, data, options):
    assert read(tmp_path, data, **options) == TEXT


def test_an_encodings_name_means_what_it_means_in_python(tmp_path):
    assert read(tmp_path, b"\x80\x81\xe9", encoding="latin-1") == "\x80\x81é"  # On the web it is cp1252.


@seeded
@given(st.text("ae \n\r€😀\u0301"), st.sampled_from(["utf-8", "utf-16"]), st.integers(4, 9), st.booleans())
def test_reading_in_pieces_changes_nothing(tmp_path_factory, content, encoding, size, tidy):
    folder, data = tmp_path_factory.mktemp("text"), f"{content}.".encode(encoding)
    expected = read(folder, data, tidy=tidy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_CHUNK", size)
        patch.setattr(documents, "_PIECE", size)
        patch.setattr(corpus, "_BATCH", size)
        assert read(folder, data, tidy=tidy) == expected


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"", {}, "has 0 tokens"),
        (b"\x89PNG\r\n\x1a\n\0\0", {}, "not text in utf-8: line 1 has the byte 0x89"),
        (b"a\r\n\x7fELF\2\1\1\0\0", {}, "line 2 has a NUL"),
        (b"a\r\rCaf\xe9", {}, "line 3 .* cp1252"),
        (TEXT.encode("utf-16")[:-1], {}, "line 3"),
        (TEXT.encode("utf-16-le"), {}, "encoding="),
        (b"a\0b\0", {}, "NUL.* encoding="),
        (TEXT.encode("utf-16-be"), {"encoding": "utf-16"}, "encoding=.* utf-16-be"),
        (TEXT.encode("utf-32"), {}, "encoding=.* utf-32"),
        (f"\ufeff{TEXT}".encode("utf-32-be"), {}, "encoding=.* utf-32"),
        (b"Caf\xe9", {"encoding": "ascii"}, "not text in ascii"),
        (b"plain", {"encoding": "ansi-ish"}, "no encoding 'ansi-ish'"),
        (b"plain", {"encoding": "zip"}, "no encoding 'zip'"),
    ],
)
def test_an_unreadable_file_is_explained(tmp_path, data, options, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        read(tmp_path, data, **options)


def test_files_are_joined_in_order_and_cut_into_blocks(tmp_path):
    for name, content in {"b.TXT": "de", "a [1].txt": "abc", "c.txt": "", ".DS_Store": "\0"}.items():
        (tmp_path / name).write_text(content)
    for paths in (tmp_path, f"{tmp_path}/*", [tmp_path / "a [1].txt", tmp_path / "b.TXT"]):
        blocks = sw.data.TextBlocks(paths, str.encode, 3, separator=70_000)
        assert [block.tolist() for block in blocks] == [[97, 98, 99], [70_000, 100, 101]]
    assert blocks[-1].dtype == torch.int64
    for tokenizer, message in [("gpt2", "AutoTokenizer"), (str.split, "token ids")]:
        with pytest.raises(sw.UsageError, match=message):
            sw.data.TextBlocks(tmp_path, tokenizer, 1)
    with pytest.raises(sw.DataError, match="no file at"):
        sw.data.TextBlocks(tmp_path / "*.md", str.encode, 1)


@pytest.mark.parametrize("pattern", ["", "*", "**/*.txt"])
def test_backups_and_clutter_folders_are_not_read(tmp_path, pattern):
    (root := tmp_path / ".data").mkdir()
    (root / "$RECYCLE.BIN").mkdir()
    for name in ("a.txt", "a.txt~", "~$a.txt", "$RECYCLE.BIN/b.txt"):
        (root / name).write_text("text")
    assert sw.data.TextBlocks(root / pattern, str.encode, 1).files == [str(root / "a.txt")]


def test_hugging_face_tokenizers_keep_text_as_text(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from tokenizers.pre_tokenizers import ByteLevel

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "Ġa", "Ġat"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("Ġ", "a"), ("Ġa", "t")])
    content = "look at <|endoftext|> and at that " * 9
    (tmp_path / "a").write_text(content)
    with pytest.warns(sw.ShardwiseWarning, match=r"has '<\|endoftext\|>'.*special_tokens=True"):
        whole = torch.cat(list(sw.data.TextBlocks(tmp_path, tokenizer, 1))).tolist()
    assert (whole.index(0), tokenizer.decode(whole[:-1])) == (len(whole) - 1, content)

    monkeypatch.setattr(documents, "_PIECE", 24)
    (bare := tokenizer.backend_tokenizer).enable_truncation(4)
    blocks = sw.data.TextBlocks(tmp_path, bare, 1, separator=0, special_tokens=False)
    assert torch.cat(list(blocks)).tolist() == whole
    assert bare.truncation
