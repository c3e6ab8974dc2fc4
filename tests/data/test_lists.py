import csv
import os
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwise as sw
from shardwise.data.labels import read_list
from tests.data.helpers import seeded

ENTRIES = [("cats/my cat 2.JPG", 0), ("#1.jpg", 12), ("dogs/é, it's; #3.png", -1)]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()


def entries(folder, content, **options):
    (folder / "list").write_bytes(content if isinstance(content, bytes) else content.encode())
    dataset = sw.data.ImageFiles(file_list=folder / "list", **options)
    return [
        (os.path.relpath(file, folder), label)
        for file, label in zip(dataset.files, dataset.labels, strict=True)
    ]


def rows(form, change=str):
    return "".join(
        form.format(name=change(name), label=label, row=row) for row, (name, label) in enumerate(ENTRIES)
    )


CLEAN = rows("{name} {label}\n")
SAVED = {
    "clean": CLEAN,
    "no last newline": CLEAN.rstrip(),
    "bom": "\ufeff" + CLEAN,
    "crlf": rows("{name} {label}\r\n") + "\x1a",
    "cr": rows("{name} {label}\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "tabs": rows("{name}\t{label}\t\n"),
    "aligned": rows("  {name:40}{label}  \n"),
    "commas": rows("{name}, {label}\n"),
    "semicolons": "sep=;\n" + rows("{name};{label};;\n") + ";;;\n",
    "quotes": rows('"{name}" {label}\n'),
    "all quoted": '"path","label"\n' + rows('"{name}","{label}"\n'),
    "backslashes": rows(".\\{name} {label}\n", lambda name: name.replace("/", "\\")),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "floats": rows("{name},{label}.0\n"),
    "comments": "# made in 2024\n\n" + rows("{name} {label}\n \n#cats/old.jpg 1\n# {name} 5\n"),
    "prose in a comment": "# Images, sorted by name\n# file list\n" + CLEAN,
    "header in a comment": "# path,label\n" + CLEAN,
    "header": "filename label\n" + CLEAN,
    "header twice": "file,label\n" + rows("{name},{label}\nfile,label\n"),
    "title": "My pets;\n\n" + rows("{name};{label}\n"),
    "title and header": "My pets, by class\nImages, all of them\nBild;Label\n" + rows("{name};{label}\n"),
    "any title for the name": "photo label\n" + CLEAN,
    "id first": "id,label,path\n" + rows('{row},{label},"{name}"\n'),
    "pandas with tabs": "\tlabel\tpath\n" + rows("{row}\t{label}\t{name}\n"),
    "empty first cells": "note\tfold\tlabel\tpath\n" + rows("\t7\t{label}\t{name}\n"),
    "other names": "owner_name,photo,url,label\n" + rows('Ann,"{name}",http://example.org/a.jpg,{label}\n'),
    "pandas": ",image_path,label\n" + rows('{row},"{name}",{label}\n'),
    "a column of y": "image,x,y,category_id,label\n" + rows('"{name}",7,8,9,{label}\n'),
    "class names": "path,class,class_id\n" + rows('"{name}",pet,{label}\n'),
    "other order": "label\tnotes\tFile name\n" + rows("{label}\tfine\t{name}\n"),
}


@pytest.mark.parametrize("form", SAVED)
def test_lists_as_people_save_them(tmp_path, form):
    touch(tmp_path, *(name for name, _ in ENTRIES))
    assert entries(tmp_path, SAVED[form]) == ENTRIES


def test_roots_absolute_names_and_encodings(tmp_path):
    touch(tmp_path, "images/é.jpg")
    assert entries(tmp_path, "é.jpg 1".encode("cp1252"), root=tmp_path / "images", encoding="cp1252") == [
        ("images/é.jpg", 1)
    ]
    assert entries(tmp_path, f"{tmp_path}/images/é.jpg 1") == [("images/é.jpg", 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a.jpg 0\n\nb.jpg 1", "line 3: .* has no file 'b.jpg'"),
        ("b.jpg 1\na.jpg 0", "line 1: .* has no file"),
        ("a.jpg\na.jpg 0", "line 1: 'a.jpg' is not `name label`"),
        ("a.jpg,cat\na.jpg,0", "line 1: .* a whole number for the label"),
        ("a.jpg 0\nand so on", "line 2"),
        ("a.jpg 0.5", "line 1: the label 0.5"),
        ("a.jpg;1.000", "line 1: .* write '1.000' without a point"),
        ("a.jpg 0 1", "line 1: 'a.jpg 0 1' is not `name label`"),
        ("file,category,target\na.jpg,0,1", "line 2: the label may be 'category' or 'target'"),
        ("file,label\n# nothing yet", "lists no file"),
        (b"a.jpg 0\r\n\xe9.jpg 1", "line 2 has the byte 0xe9.* cp1252"),
        ("a.jpg 0".encode("utf-16-le"), "line 1 has a NUL.* encoding="),
        ("path\tfold\tlabel\na.jpg\t3\t", "line 2: the label '' is not a whole number"),
        ("path fold label width\na.jpg 0 640", "line 2: it has fewer fields"),
        ("path,fold,label\na.jpg,1,000,0", "line 2: it has more fields"),
        ("id,label,path\n#7,0,a.jpg", "line 2: it may be a comment or an entry"),
        ("Once upon a time\n" * 200, "line 101: 'Once upon"),
        ("a.jpg 0\n" + "x" * 70_000, "line 2: over 65,536"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_faulty_list_names_line_and_cause(tmp_path, content, message):
    touch(tmp_path, "a.jpg")
    with pytest.raises(sw.DataError, match=message):
        entries(tmp_path, content)


UNCERTAIN = [
    (
        "mask_path,image_path,label\nm.png,a.jpg,1",
        "name may be 'mask_path' or 'image_path'",
        "image_path label",
    ),
    ("photo,mask_path,label\na.jpg,m.png,1", "name may be 'photo' or 'mask_path'", "photo label"),
    ("image_id,mask_path,label\na.jpg,m.png,1", "name may be 'image_id' or 'mask_path'", "image_id label"),
    ("image_id,mask_path,fold,label\na,a.jpg,3,1", "may be 'image_id' or 'mask_path'", "mask_path label"),
    ("mask,photo,label\nm.png,a.jpg,1", "name may be 'mask' or 'photo'", "photo label"),
    ("path,fold\na.jpg,1", "surely the label. The columns are 'path', 'fold'", "path fold"),
    ("filename,width\na.jpg,1", "surely the label. The columns are 'filename', 'width'", "filename width"),
    ("filename width\na.jpg 1", "surely the label. The columns are 'filename', 'width'", "filename width"),
    ("Bild;Klasse\na.jpg;1", "surely the label. The columns are 'Bild', 'Klasse'", "Bild Klasse"),
    ("# path,fold\na.jpg,1", "surely the label. The columns are 'path', 'fold'", "path fold"),
    ("Image Path,FOLD\na.jpg,1", "surely the label", "image_path fold"),
    ("path,fold,grade\na.jpg,4,1", "surely the label", "path grade"),
    ("image,x,y\na.jpg,1,8", "surely the label", "image x"),
    ("path,class,class_id\na.jpg,1,8", "label may be 'class' or 'class_id'", "path class"),
]


@pytest.mark.parametrize(("content", "message", "columns"), UNCERTAIN, ids=lambda each: each[:24])
def test_uncertain_columns_are_named_and_can_be_chosen(tmp_path, content, message, columns):
    touch(tmp_path, "a.jpg", "m.png")
    with pytest.raises(sw.DataError, match=f"line 2: .*{message}.* columns="):
        entries(tmp_path, content)
    assert entries(tmp_path, content, columns=columns.split()) == [("a.jpg", 1)]


def test_columns_that_the_list_lacks(tmp_path):
    touch(tmp_path, "a.jpg")
    for content, message in [
        ("path,fold\na.jpg,1", "'path', 'grade'. The line above has 'path', 'fold'"),
        ("path,fold,size\na.jpg,1,2", "'path', 'grade'. The line above has 'path', 'fold', 'size'"),
        ("a.jpg,1", "no header above it"),
        ("path,grade,grade\na.jpg,1,2", "different titles"),
    ]:
        with pytest.raises(sw.DataError, match=message):
            entries(tmp_path, content, columns=("path", "grade"))
    for columns in ("ab", ["path"], ("path", "path"), (0, 1), ("path", "label", "start")):
        with pytest.raises(sw.UsageError, match="columns takes the titles"):
            entries(tmp_path, "a.jpg,1", columns=columns)
    with pytest.raises(sw.UsageError, match="Pass file_list="):
        sw.data.ImageFiles(tmp_path, columns=("path", "label"))


@pytest.mark.parametrize(
    "content",
    [
        "x" * 60_000 + ".jpg 1",
        "a.jpg 1." + "5" * 60_000,
        "path," + "t," * 20_000 + "t\na.jpg,1",
        "path," + "\x01" * 60_000 + "\na.jpg,1",
    ],
    ids=["name", "label", "titles", "title"],
)
def test_a_message_quotes_only_a_little(tmp_path, content):
    touch(tmp_path, "a.jpg")
    with pytest.raises(sw.DataError) as caught:
        entries(tmp_path, content)
    assert len(str(caught.value)) < 600


def test_a_huge_list_is_refused_unread(tmp_path):
    with (tmp_path / "list").open("wb") as file:
        file.truncate(5 << 30)
    with pytest.raises(sw.DataError, match="larger than the limit of 4 GiB"):
        sw.data.ImageFiles(file_list=tmp_path / "list")


def test_the_files_that_exist_decide_where_a_name_ends(tmp_path):
    def read(text):
        (tmp_path / "list").write_text(text)
        return [
            (os.path.basename(e.file), e.label, e.bounds)
            for e in read_list(tmp_path / "list", None, None, bounds="timestamps")
        ]

    touch(tmp_path, "take 2")
    assert read("take 2 5 0.5\ntake 2;5;0,5;1,5") == [("take 2", 5, (0.5,)), ("take 2", 5, (0.5, 1.5))]
    touch(tmp_path, "take")
    with pytest.raises(sw.DataError, match=r"line 1: .* both exist"):
        read("take 2 5")
    assert read('"take 2" 5') == [("take 2", 5, ())]


def bounds_in(folder, text, unit="timestamps"):
    touch(folder, "a.mp4")
    (folder / "list").write_text(text)
    return [entry.bounds for entry in read_list(folder / "list", None, None, bounds=unit)]


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("path,label,time_start,time_end,split\na.mp4,0,2,3,train", "timestamps"),
        ("id,video,Start (s),End (s),fps,label\n7,a.mp4,2,3,25,0", "timestamps"),
        ("path,label,frame_start,frame_end\na.mp4,0,2.0,3.0", "frames"),
    ],
)
def test_a_header_finds_start_and_end(tmp_path, text, unit):
    assert bounds_in(tmp_path, text, unit) == [(2, 3)]


@pytest.mark.parametrize(
    ("text", "unit", "message"),
    [
        ("path,label,start,duration\na.mp4,0,2,3", "timestamps", "line 2: .* 'duration'"),
        ("path,label,von,bis\na.mp4,0,2,3", "timestamps", "line 2: .* 'von'"),
        ("path,label,end\na.mp4,0,3", "timestamps", "line 2: .* 'end'"),
        ("path,label,start_ms,end_ms\na.mp4,0,0,300", "timestamps", "line 2: .* 'start_ms'"),
        ("path,label,start_frame,end_frame\na.mp4,0,0,9", "timestamps", "'start_frame'.* file_list_format"),
        ("path,label,from,start,end\na.mp4,0,1,2,3", "timestamps", "start may be 'from' or 'start'"),
        ("path,width,height\na.mp4,64,48", "timestamps", "surely the label.* columns="),
        ("Film,Breite,Tiefe\na.mp4,64,48", "timestamps", "surely the label.* columns="),
        ("a.mp4\t0\t1,000\t2,000", "frames", "line 1: .* '1,000'"),
        ("a.mp4;0;1.000;2.000", "frames", "line 1: .* '1.000'"),
        ("a.mp4,0,n/a,3", "timestamps", "line 1: 'a.mp4,0,n/a,3' is not `name label"),
    ],
)
def test_bounds_are_neither_dropped_nor_guessed(tmp_path, text, unit, message):
    with pytest.raises(sw.DataError, match=message):
        bounds_in(tmp_path, text, unit)


NAMES = st.text("ab1 ,;#'\"é-", max_size=8).map(lambda stem: f"{stem}x.jpg".strip())


@seeded
@given(
    st.lists(st.tuples(NAMES, st.integers(-9, 10**17)), min_size=1, max_size=5),
    st.sampled_from(" ,;\t"),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.booleans(),
)
def test_whatever_csv_writes_reads_back(tmp_path_factory, listed, delimiter, quoting, encoding, has_header):
    touch(folder := tmp_path_factory.mktemp("list"), *(name for name, _ in listed))
    with open(folder / "written", "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(
            [("name", "label")] * has_header + listed
        )
    assert entries(folder, (folder / "written").read_bytes(), encoding=encoding) == listed


@seeded
@given(
    st.binary(max_size=30)
    | st.lists(st.sampled_from(["a.jpg", "label", "file", *'1e9.-, ;"#\n\\²'])).map("".join)
)
def test_any_list_reads_or_is_refused(tmp_path_factory, content):
    touch(folder := tmp_path_factory.mktemp("list"), "a.jpg")
    try:
        found = entries(folder, content)
    except sw.DataError:
        return
    assert {name for name, _ in found} == {"a.jpg"}
