import csv
import io
import json

import pandas as pd
import pytest

from captum_amortized.cli.records import Records, Source

TEXTS = [
    'A "lovely" film, naïve; café',
    "two\nlines",
    "NA",
    "",
    "null",
    "007",
    " =1+1 ",
    "It’s 5 €",
]
ROWS = [[str(i), text] for i, text in enumerate(TEXTS)]


def table(header=("id", "text"), rows=ROWS, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def json_lines(key="text"):
    return "".join(json.dumps({"id": i, key: x}, ensure_ascii=False) + "\n" for i, x in ROWS)


def texts_and_columns(records):
    return [(x.text, x.columns) for x in records]


@pytest.fixture
def read(tmp_path):
    def reading(name, contents, pair=None, keep=(), **said):
        (path := tmp_path / name).write_bytes(
            contents if isinstance(contents, bytes) else contents.encode()
        )
        return list(Records(Source(path, name, **said), pair, keep))

    return reading


TABLES = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t"),
    "unnamed": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "case.CSV": table((" ID", "Text ")),
    "review.csv": table(("id", "Review_Text")),
    "blank.csv": "\n" + table(rows=[*ROWS[:3], [], ["", ""], *ROWS[3:], []]),
    "title.csv": "Reviews, as of May\n\n" + table(),
    "padded_title.csv": "Reviews;\n;\n" + table(delimiter=";"),
    "plain_title.csv": "Reviews\n" + table(),
    "comma_title.csv": "Reviews, as of May\n" + table(),
    "comments_above.csv": "# Exported: 2024-05-01\n# Source: a shop\n" + table(),
    "groups_above.csv": "Details,\n" + table(),
    "commas.txt": table(),
    "array": json.dumps([{"id": i, "text": x} for i, x in ROWS]),
    "clean.jsonl": json_lines(),
    "blank.jsonl": "\n" + json_lines("TEXT").replace("\n{", "\n\n{"),
    "array.json": json.dumps([{"id": i, "text": x} for i, x in ROWS], indent=1),
}


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("name", TABLES)
def test_files_as_people_save_them(read, name, encoding, ending):
    records = read(name, TABLES[name].replace("\n", ending).encode(encoding), keep=["id"])
    assert [[*x.columns.values(), x.text] for x in records] == ROWS


def test_parquet(read):
    frame = pd.DataFrame({"stars": [1, 2, 3], "Text": ["NA", None, "good"]})
    records = read("named wrongly.bin", frame.to_parquet(), keep=["*"])
    assert texts_and_columns(records) == [
        ("NA", {"stars": 1}),
        ("", {"stars": 2}),
        ("good", {"stars": 3}),
    ]


def test_lines_of_text_stay_aligned(read):
    texts = ["Good, but long", "", '"Quoted"', "a\u2028b\x0cc"]
    assert [x.text for x in read("a.txt", "\r\n".join(texts) + "\r\n")] == texts


@pytest.mark.parametrize(
    ("name", "contents", "texts"),
    [
        ("a.csv", "id,type,body\n1,image,a\n2,text,b\n3,text,c\n4,video,d\n", list("abcd")),
        ("a.csv", "type,body\ntext,a\n\ntext,b\nimage,c\n", list("abc")),
        ("a.csv", "review\ngood\ntext\nfine\n", ["good", "text", "fine"]),
        ("a.csv", "review\nA, b\nC, d\nE, f\n", ["A, b", "C, d", "E, f"]),
        ("a.csv", "My export\n\nreview\na\nb\n", ["a", "b"]),
        ("a.tsv", 'text\n"Great" is the word\n', ['"Great" is the word']),
        ("a.csv", "# Exported today\n# By me\ntext\na\nb\n", ["a", "b"]),
        ("a.csv", ",review\n0,a b\n1,c d\n2,e f\n", ["a b", "c d", "e f"]),
        ("a.csv", ",review\nx,a b\ny,c d\nz,e f\n", ["a b", "c d", "e f"]),
        ("a.csv", 'id, review\n1,"a, b"\n2, c\n3, "d, e"\n', ["a, b", "c", "d, e"]),
        ("a.csv", "Reviews\n\ntext\na\nb\n", ["a", "b"]),
        ("a.csv", "id;text\n1;a, b, c\n2;d, e, f\n", ["a, b, c", "d, e, f"]),
        ("a.txt", "text, label\na fine film, good\n", ["a fine film"]),
        ("a.txt", "review, likes\na fine film, 12\n", ["a fine film"]),
        ("a.txt", "review,mood\na fine film,calm\n", ["a fine film"]),
        ("a.txt", "[1] A note\n[2] Another\n", ["[1] A note", "[2] Another"]),
    ],
)
def test_a_row_is_not_taken_for_the_header(read, name, contents, texts):
    assert [x.text for x in read(name, contents)] == texts


@pytest.mark.parametrize("name", ["a.txt", "standard input"])
@pytest.mark.parametrize(
    "texts",
    [
        ["Content, happy and calm", "Sad, tired and bored", "Angry, but fair"],
        ["Content, happy", "Sad, tired"],
        ["Text, call, or write", "Short, sweet, and dull"],
        ["Content,happy and calm", "Sad, tired and bored", "Angry, but fair"],
        ["Content,happy and calm", "Sad,tired and bored"],
        ["Comments; none", "Acting; wooden"],
        ["Review | The Lighthouse", "Interview | Its director"],
        ["Loved it", "Body, mind and soul", "Slow, but worth it"],
        ["Message, received", "Plain", "Simple"],
    ],
)
def test_sentences_with_commas_are_read_whole(read, name, texts):
    assert [x.text for x in read(name, "\n".join(texts))] == texts


def test_sentences_without_a_header_are_read_whole(read):
    texts = ["Content, happy and calm", "Sad, tired and bored"]
    assert [x.text for x in read("a.csv", "\n".join(texts), has_header=False)] == texts


@pytest.mark.parametrize(
    "cells",
    [
        ["12", "0", "7"],
        ["1,204", "", "3.5k"],
        ["n/a", "N/A", "4"],
        ["12 comments", "1 comment", "0 comments"],
        ["TRUE", "FALSE", "TRUE"],
        ["2024-05-01", "2024-05-02T10:00", ""],
        ["open", "closed", "open"],
        ["https://example.com/a", "https://example.com/b", ""],
        [12, 0, 7],
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_column_is_not_chosen_for_its_name_alone(read, name, cells):
    def saved(**columns):
        frame = pd.DataFrame(columns)
        if name == "a.jsonl":
            return frame.to_json(orient="records", lines=True)
        return frame.to_csv(index=False) if name == "a.csv" else frame.to_parquet()

    texts = ["A warm and funny film", "The plot is dull", "Not for me"]
    with pytest.raises(ValueError, match="'title'.*'comments' holds mostly.*--text-column"):
        read(name, saved(title=texts, comments=cells))
    assert [x.text for x in read(name, saved(review=texts, comments=cells))] == texts


def test_a_count_named_text_is_not_chosen_unless_the_user_names_it(read):
    contents = "review,text\nA fine film,3\nToo long,2\n"
    assert [x.text for x in read("a.csv", contents)] == ["A fine film", "Too long"]
    assert [x.text for x in read("a.csv", contents, text_column="text")] == ["3", "2"]


@pytest.mark.parametrize(
    ("film", "text"), [("The Big Sleep", "とても良い映画"), ("The Big Sleep", ""), ("Up", "😀")]
)
def test_texts_without_spaces_are_texts(read, film, text):
    assert read("a.csv", table(("film", "comments"), [[film, text]]))[0].text == text


@pytest.mark.parametrize(
    ("name", "contents", "texts"),
    [
        ("a.csv", "text\na\n\nb\n", ["a", "", "b"]),
        ("a.csv", "text\r\n\r\na\r\n\r\n\r\nb\r\n", ["", "a", "", "", "b"]),
        ("a.tsv", "review\na\n\nb", ["a", "", "b"]),
        ("a.csv", "text,\na,\n,\nb,\n", ["a", "", "b"]),
        ("a.csv", "My export\n\ntext\na\n\nb\n", ["a", "", "b"]),
        ("a.csv", "text\na\n\nb\n\n\n", ["a", "", "b"]),
        ("a.csv", 'text\na\n""\n', ["a", ""]),
        ("a.csv", "text\r\r\na\r\r\nb\r\r\n", ["a", "b"]),
    ],
)
def test_a_blank_line_in_one_column_is_an_empty_text(read, name, contents, texts):
    assert [x.text for x in read(name, contents)] == texts


def test_a_tsv_without_quoting(read):
    records = read("a.tsv", 'sentence\tlabel\n"Good" is too kind\t0\n"No end\t1\n')
    assert [x.text for x in records] == ['"Good" is too kind', '"No end']


def test_pairs_and_files_without_a_header(read):
    said = {"text_column": "2", "has_header": False}
    for contents in ("1,a,b\n2,c,d\n", "sep=;\n1;a;b\n2;c;d\n"):
        assert texts_and_columns(read("a.csv", contents, pair="3", **said)) == [
            (("a", "b"), {}),
            (("c", "d"), {}),
        ]
    assert texts_and_columns(read("a.csv", "1;a, b, c, d\n", **said)) == [("a, b, c, d", {})]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Этот фильм мне очень понравился, хотя конец был немного затянут."),
        ("cp1252", "Ce film était très réussi, même si la fin m’a déçu."),
        ("cp1252", "Der Film war schön, aber für meinen Geschmack größtenteils zu lang."),
        ("cp1251", "Хороший фильм"),
        ("cp1252", "A naïve café film"),
        ("cp1252", "The décor was a cliché"),
        ("cp1252", "It’s not worth 5 € – don’t go"),
        ("cp1250", "Ten film był świetny, chociaż zakończenie mogło być dużo lepsze."),
        ("cp1250", "Skvělý film, vřele doporučuji všem přátelům."),
        ("cp1250", "Odličan film, svakako ću ga preporučiti."),
        ("cp932", "①とても良い映画"),
        ("cp932", "面白かった"),
        ("cp949", "정말 똠방각하 같은 영화였습니다"),
        ("gbk", "这部电影非常好看"),
        ("cp950", "這部電影非常好看"),
        ("cp874", "ภาพยนตร์เรื่องนี้ดีมาก"),
        ("utf-16-le", "Замечательный кинофильм"),
        ("cp932", "この映画はとても面白かったですが、最後は少し長すぎました。"),
    ],
)
def test_a_short_file_in_a_windows_encoding(read, encoding, text):
    assert read("a.csv", f'id,text\n1,"{text}"\n'.encode(encoding))[0].text == text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accents_may_be_at_the_end_of_a_large_file(read, encoding):
    contents = ("plain words " * 100 + "\n") * 250 + "The décor was a cliché"
    assert read("a.txt", contents.encode(encoding))[-1].text == "The décor was a cliché"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Not worth £5 – don’t go"),
        ("cp1250", "Kitűnő film, a szereplők is nagyon jók voltak, örülök."),
        ("mac_roman", "A naïve café film"),
        ("cp850", "A naïve café film"),
    ],
)
def test_the_user_can_name_the_encoding(read, encoding, text):
    assert read("a.txt", text.encode(encoding), encoding=encoding)[0].text == text


def test_an_encoding_that_does_not_fit_is_refused(read):
    with pytest.raises(ValueError, match="a.txt is not valid utf-8.*--encoding"):
        read("a.txt", "café".encode("cp1252"), encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "title,summary\na,b\n", "'title', 'summary'.*--text-column"),
        ("a.csv", "review,comment\na,b\n", "'review', 'comment'.*--text-column"),
        ("a.csv", "Reviews,,\nid,stars,opinion\n1,5,a\n2,1,b\n", "'opinion'.*--text-column"),
        ("a.csv", "Reviews\nid,stars,opinion\n1,5,a\n2,1,b\n", "'opinion'.*--text-column"),
        ("a.csv", "a fine film\na poor one\n", "header or a text.*--no-header"),
        ("a.csv", "id,text\n1,a\n2,b\n3,a, b\n", "Line 4 of a.csv has 3 cells"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "Line 2 of a.csv is not valid CSV"),
        ("a.csv", "Content, happy and calm\nSad, tired and bored\n", "header or a text"),
        ("a.csv", "id,comments\n1,12\n2,7\n", "'comments' holds mostly numbers"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary data"),
        ("a.csv", "id,text\n", "holds no texts"),
        ("a.csv", "", "holds no texts"),
        ("a.xlsx", b"PK\x03\x04...", "workbook"),
        ("a.parquet", b"PAR1 and no more", "a.parquet cannot be read as Parquet"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "Line 2 of a.jsonl is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"id": 1}', "Line 2 of a.jsonl has no 'text'"),
        ("a.jsonl", '{"text": ["a"]}', "must have a text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "not valid Unicode"),
    ],
)
def test_a_refusal_names_the_cause(read, name, contents, message):
    with pytest.raises(ValueError, match=message):
        read(name, contents)


@pytest.mark.parametrize("depth", [100, 200_000])
def test_the_limit_on_nesting(read, depth):
    def line(levels):
        return '{"text": "a", "x": ' + "[" * levels + "]" * levels + "}"

    assert read("a.jsonl", line(99))[0].text == "a"
    with pytest.raises(ValueError, match="limit of 100 levels"):
        read("a.jsonl", line(depth))


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_the_limit_on_a_text(read, name):
    assert len(read(name, "text\n" + "a" * 1_000_000)[-1].text) == 1_000_000
    with pytest.raises(ValueError, match="Line 2.*limit.*10,000,000"):
        read(name, "text\n" + "a" * 10_000_001)
