"""The parsers of workloads: cells, convolutions and CSV files."""

import contextlib
import csv
import io

import pytest
from hypothesis import given, settings, strategies as st

from fewbits._cli.text import read_text
from fewbits._ops import LARGEST_EXTENT
from fewbits._workloads import columns, sheets

CLEAN = """name,m,n,k,weights,bias,image,filters,stride
Größe,128,32000,4096,int4:128,yes,,,
stem,,,,int8:row,no,8x3x224x224,64x7x7,2
"""
SAVED = {
    "byte-order mark and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR alone": CLEAN.replace("\n", "\r").encode(),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": CLEAN.replace(",", ";").replace("32000", "32.000").replace("96", "96,00"),
    "a declared delimiter": "sep=;\n" + CLEAN.replace(",", ";"),
    "all quoted": "\n".join('"' + x.replace(",", '","') + '"' for x in CLEAN.splitlines()),
    "blank rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n , ,,\n"),
    "empty columns": "," + CLEAN.replace("\n", ",,\n,"),
    "short rows": CLEAN.replace("yes,,,", "yes"),
    "case and spaces": CLEAN.replace("name,m,n,k,weights", " Name , M,N,K, WEIGHTS ")
    .replace("yes", "TRUE")
    .replace("x7", " X 7"),
    "formatted numbers": CLEAN.replace("32000", '"32,000"').replace("4096", "4096.0"),
    "spaces in numbers": CLEAN.replace("32000", "32\xa0000"),
}


def rows_of(text):
    return [cells for _, cells in sheets.read(text)]


@pytest.mark.parametrize("name", SAVED)
def test_a_spreadsheets_file_reads_as_a_clean_one(name, tmp_path):
    content = SAVED[name]
    (file := tmp_path / "a.csv").write_bytes(content.encode() if type(content) is str else content)
    first, second = found = rows_of(read_text(file, None))
    assert found == rows_of(CLEAN)
    assert (first["name"], first["n"], first["k"], first["bias"]) == ("Größe", 32000, 4096, True)
    assert second["filters"] == (64, 7, 7)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("n,k\n\n1,2.5", 3, "k is '2.5'"),
        ("n,k\n1,4.096", 2, "k is '4.096'"),
        ("n,k\n1,4.10E+03", 2, "in digits"),
        ("n;k\n1;40,96", 2, "k is '40,96'"),
        ("n,k\n4,096,8", 2, "column 3 has '8', but no name"),
        ('name,n\n"two\nlines",1\nx,0', 4, "n is '0'"),
        ('n,k\n1,2\n"1,2\n3,4', 3, "not CSV"),
        ("m,n\n9-1,2", 2, "smaller end"),
        ("n,weights\n1,int4:nope", 2, "weights is 'int4:nope'"),
        ("\nn,kay\n1,2", 2, "'kay' is no column"),
        ("n,N\n1,2", 1, "n twice"),
    ],
)
def test_a_fault_has_its_line(text, line, message):
    ((found, error),) = [each for each in sheets.read(text) if isinstance(each[1], ValueError)]
    assert found == line and message in str(error)


@given(st.integers(1, LARGEST_EXTENT), st.sampled_from(["{}", "{}.0", "{:,}", "{:,}.00", " {} "]))
def test_a_count_is_read_in_any_format(number, form):
    assert columns.count(form.format(number)) == number
    assert columns.rows(f"1-{form.format(number)}") == range(1, number + 1)


@given(st.sampled_from(list(columns.COLUMNS)), st.text("0123456789x-.,: eint٣²", max_size=12))
def test_a_cell_is_read_or_refused_by_name(column, text):
    try:
        columns.parsed(column, text)
    except ValueError as error:
        assert str(error).startswith(f"{column} is ")


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*'nk,;\t"\n 10x', "m", "name", "sep=", "image"]), max_size=20))
def test_any_text_gives_cells_or_faults_in_order(parts):
    text = "".join(parts)
    lines = [line for line, _ in sheets.read(text)]
    assert lines == sorted(set(lines)) and all(1 <= x <= text.count("\n") + 1 for x in lines)


@given(st.text("=+-@' ,;\"aé$", min_size=1).filter(lambda name: name == name.strip()))
def test_a_name_is_written_as_text_and_read_back(name):
    text = sheets.written([{"name": name, "n": 3, "speedup": 1.5}])
    assert rows_of(text.replace("\r\n", "\n")) == [{"name": name, "n": 3}]
    assert list(csv.reader(io.StringIO(text)))[1][0].lstrip()[0] not in "=+-@"


@st.composite
def convolutions(draw):
    axes, groups = draw(st.integers(1, 3)), draw(st.integers(1, 3))

    def sides(least, most):
        return "x".join(str(draw(st.integers(least, most))) for _ in range(axes))

    steps = [f"stride={sides(1, 3)}", f"padding={sides(0, 2)}", f"dilation={sides(1, 2)}"]
    given = draw(st.lists(st.sampled_from([*steps, f"groups={groups}"]), unique=True))
    return ":".join([f"2x{4 * groups}x{sides(5, 9)}", f"{groups}x{sides(1, 3)}", *given])


@settings(max_examples=40)
@given(convolutions())
def test_a_convolution_survives_its_text_and_a_file(text):
    workload = columns.workload_of(columns.convolution(text), (), "")
    (cells,) = rows_of(sheets.written([columns.cells_of(workload, 1)]).replace("\r\n", "\n"))
    for again in (cells, columns.convolution(columns.size_text(workload, 1))):
        assert columns.workload_of(again, (), "") == workload


@given(
    st.lists(st.sampled_from([*":=x0", "2x4x5x5", "4x3x3", "stride", "groups", "3"]), max_size=9)
)
def test_any_convolution_is_read_or_refused(parts):
    with contextlib.suppress(ValueError):
        assert min(columns.workload_of(columns.convolution("".join(parts)), (), "").shape) > 0


@given(st.lists(st.tuples(st.integers(1, 3000), st.integers(0, 600)), min_size=1, max_size=4))
def test_spans_hold_each_count_of_rows_once(pairs):
    rows = [range(first, first + more + 1) for first, more in pairs]
    spans = columns.workload_of({"n": 8, "k": 8}, rows, "").spans()
    assert [m for span in spans for m in span] == sorted({m for each in rows for m in each})
