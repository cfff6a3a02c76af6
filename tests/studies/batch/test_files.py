import datetime
import json

import openpyxl
import pytest

from tests.studies.batch.conftest import table

TRICKY = 'id,input,note\n00123,NA, 1e3\n2,"say ""hi""\r\nand go",=1+1\n3,,null\n4,=cmd|calc,\n'


def test_every_cell_comes_out_as_it_went_in_and_no_answer_is_a_formula(labctl, batch, echo):
    result = batch(TRICKY, "--model a/m --model b/m --json")
    assert table(labctl.folder / "out.csv") == [
        ["id", "input", "note", "a/m", "b/m"],
        ["00123", "NA", " 1e3", "NA", "NA"],
        ["2", 'say "hi"\r\nand go', "=1+1", 'say "hi"\r\nand go', 'say "hi"\r\nand go'],
        ["3", "", "null", "", ""],
        ["4", "=cmd|calc", "", "'=cmd|calc", "'=cmd|calc"],
    ]
    totals = json.loads(result.stdout)["models"][0]
    assert [totals[name] for name in ("rows", "answered", "empty", "failed", "input_tokens")] == [4, 3, 1, 0, 30]
    assert (len(echo.bodies), (labctl.folder / "out.errors.csv").exists()) == (6, False)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id;input\r\n01;안녕, you\r\n", ""),
        ('\ufeffMy prompts,\n\nid,input\n,\n01,"안녕, you"\n\n', ""),
        ('id, Input\n01, "안녕, you"\n', ""),
        ("id\tinput\n01\t안녕, you", ""),
        ("id;input\n01;안녕, you\n".encode("euc-kr"), "--encoding EUC-KR"),
        ("id\tQuestion\n01\t안녕, you\n".encode("utf-16"), "--encoding utf-16 --column question"),
    ],
    ids=["semicolons", "BOM and title", "spaces", "tabs", "EUC-KR", "UTF-16"],
)
def test_how_a_file_was_saved_changes_nothing(labctl, batch, content, options):
    batch(content, f"--model m {options}")
    assert table(labctl.folder / "out.csv")[1:] == [["01", "안녕, you", "안녕, you"]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"input\n" + b"fine\n" * 9000 + "안녕".encode("euc-kr"), "", "--encoding"),
        ("input\nhi\n", "--encoding klingon", "is not known"),
        ("question\nhi\n", "", "--column"),
        ("input\n\n", "", "holds no prompt"),
        ('id,input\n1,"open\n2,x\n', "", "line 3"),
        ("id,input\n1,a,b\n", "", "more cells than the header"),
        ("input\nhi\n", "--expected truth", "no columns named truth"),
        ("input\nhi\n", "--output in.csv", "would replace the input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_wrong_file_is_refused_before_any_request(batch, echo, content, options, message):
    assert message in batch(content, f"--model m {options}", status=2).stderr
    assert not echo.bodies


def test_an_edit_of_the_input_meanwhile_does_not_reach_the_output(labctl, batch, echo):
    def edit(prompt, body):
        (labctl.folder / "in.csv").write_text("id,input\n0,new\n1,a\n")
        return prompt

    echo.reply = edit
    batch("id,input\n1,a\n", "--model m")
    assert table(labctl.folder / "out.csv")[1:] == [["1", "a", "a"]]


def test_a_workbook_keeps_its_types(labctl, batch):
    book, day = openpyxl.Workbook(), datetime.datetime(2027, 1, 31)
    for row in (["A title"], ["id", "INPUT", "day"], [123, "x", day], [], ["007", "+1+_x005F_x0041_ _x001B_", 2.5]):
        book.active.append(row)
    book.active["A3"].number_format = "00000"
    book.save(labctl.folder / "in.xlsx")
    batch(None, "--model m --output out.xlsx", "in.xlsx")
    rows = list(openpyxl.load_workbook(labctl.folder / "out.xlsx").active.iter_rows())
    assert [cell.value for cell in rows[1]] == ["00123", "x", day, "x"]
    assert (rows[2][0].value, rows[2][2].value, rows[2][3].data_type) == ("007", 2.5, "s")


def test_an_answer_in_a_workbook_is_text(labctl, batch):
    batch("input\n=1+1\x1b\n", "--model m --output out.xlsx")
    cell = openpyxl.load_workbook(labctl.folder / "out.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+1_x001B_", "s")


def test_json_lines_keep_their_values_and_their_keys(labctl, batch):
    batch(
        '{"input":"=a","n":1.10,"tags":[{"x":null}]}\n\n{"id":"007","input":"b"}\n',
        "--model m --output o.jsonl",
        "in.jsonl",
    )
    assert (labctl.folder / "o.jsonl").read_text().splitlines() == [
        '{"input":"=a","n":1.10,"tags":[{"x":null}],"m":"=a"}',
        '{"input":"b","id":"007","m":"b"}',
    ]


def test_matches_and_cut_answers_are_counted_and_the_page_shows_text(labctl, batch, page):
    (labctl.folder / "models.txt").write_text("# mine\r\nm\r\n\r\nm\r\n")
    content = "input,truth\nParis.,paris\nLyon,Nice\n<script>document.title='x'</script>,\n"
    result = batch(content, "--models models.txt --expected Truth --max-tokens 20")
    assert "50%" in result.stdout
    assert "1 answer(s) were cut" in result.stdout
    page.goto((labctl.folder / "out.html").as_uri())
    assert page.locator("#answers tr").last.locator("td").all_inner_texts()[3].strip() == "<script>document.tit [cut]"
    assert page.locator(".match").count() == 1


def test_match_chooses_how_answers_are_compared(batch):
    content = "input,truth\nThe capital of France is Paris.,Paris\nLyon,Nice\n"
    assert "50%" in batch(content, "--model m --expected truth --match contains").stdout
    assert "row 1: --match number needs" in batch(content, "--model m --expected truth --match number", status=2).stderr
