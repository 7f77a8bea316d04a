"""`fewbits profile`."""

import csv
import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import fewbits as fb
from fewbits import _cli
from fewbits._profile import operands, profiler, roofline
from fewbits._runtime import timing
from fewbits._workloads import columns, sheets
from fewbits.gemm._gpu import records
from tiny_models import tiny

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "ROUND_SECONDS", {"cpu": 1e-6, "cuda": 1e-6})
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(operands, "_MOST_COPIES", 3)
    monkeypatch.setattr(roofline, "COLD_BYTES", 1 << 16)
    monkeypatch.setattr(roofline, "SIDES", {"cpu": 32, "cuda": 256})
    transformers.logging.disable_progress_bar()


@pytest.fixture
def profile(capsys):
    def run(line, device="cpu"):
        capsys.readouterr()
        status = _cli.main(["profile", *line.split(), "--device", device])
        out, errors = capsys.readouterr()
        if status:
            raise ValueError(errors + out)
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out

    return run


@pytest.fixture
def nothing_runs(monkeypatch):
    monkeypatch.setattr(operands.Operands, "__init__", lambda *_: pytest.fail("it ran"))


def csv_rows(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def described(report):
    return [{k: v for k, v in row.items() if k in columns.COLUMNS} for row in report["results"]]


def test_the_figures_follow_from_the_times(profile, monkeypatch):
    monkeypatch.setattr(profiler, "time_rounds", lambda *_: [[2e-6], [6e-6]])
    # Each ceiling's sides take a millisecond.
    monkeypatch.setattr(roofline, "time_sides", lambda sides, *_: [1e-3] * len(sides))
    found = profile("int8:row --input int8:row --prequantized --shape 64x128 --rows 16 --json")
    (row,) = found["results"]
    moved, operations = (16 + 64) * (128 + 4) + 16 * 64 * 2, 2 * 16 * 64 * 128
    assert found["gb_per_s"] == pytest.approx(2 * 4 * 2**15 / 1e-3 / 1e9)
    assert found["tflops"] == {"int8": pytest.approx(2 * 32**3 / 1e-3 / 1e12)}
    expected = {"microseconds": 2, "speedup": 3, "gb_per_s": moved / 2e3}
    expected |= {"tflops": operations / 2e6, "roofline": operations / (2 * 32**3) * 500}
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert (row["math"], row["limit"], row["is_cold"]) == ("int8", "compute", False)


@pytest.mark.parametrize(
    ("ours", "theirs", "is_noisy"),
    [
        ([10, 11, 10, 90, 10], [8] * 5, False),
        ([10] * 5, [640, 8, 610, 650, 590], True),
        ([10, 30, 10, 20, 10], [8] * 5, True),
    ],
)
def test_rounds_that_disagree_are_flagged(ours, theirs, is_noisy, profile, monkeypatch):
    monkeypatch.setattr(profiler, "time_rounds", lambda *_: [ours, theirs])
    table = profile("--shape 8x8 --rows 1 --output out.csv")
    assert ("x?" in table) == ("\n? The rounds" in table) == is_noisy
    assert csv_rows("out.csv")[0]["is_noisy"] == ("yes" if is_noisy else "no")


def parsed(*words):
    return _cli._parser().parse_args(["profile", *words])


def test_commas_and_spaces_separate_the_values_of_a_flag():
    found = parsed("--rows", "1,128,", "2-4 512", "--shape", "8x128,256x8", "--rows", "7")
    assert [(x[0], x[-1]) for x in found.rows] == [(1, 1), (128, 128), (2, 4), (512, 512), (7, 7)]
    assert found.shape == [(8, 128), (256, 8)]


@pytest.mark.parametrize(
    "flags",
    [
        "--rows 4,096",
        "--rows 1'128",
        "--rows ,",
        "--shape 14,336x512",
        "--split-k 1,128",
        "--tile 64x64x1,128",
        "--conv 1x8x4x4:1,128x3x3",
    ],
)
def test_a_flag_never_joins_digits(flags, capsys):
    with pytest.raises(SystemExit):
        parsed(*flags.split())
    assert f"argument {flags.split()[0]}: " in capsys.readouterr().err


def test_a_switch_alone_means_yes():
    found = parsed("--fast-accum", "--stream-k", "no", "--parallel-split-k")
    assert (found.fast_accum, found.stream_k, found.parallel_split_k) == (True, False, True)


def test_written_floats_stay_floats_under_a_scheme(profile):
    found = profile("--shape 8x32 --rows 1 --json --output out.csv")
    assert described(profile("int8:row --input int8:row --csv out.csv --json")) == described(found)


def test_a_scheme_that_does_not_suit_a_filter_is_named(profile, nothing_runs):
    with pytest.raises(ValueError, match=r"scheme int4:128 .* input channels is 3: too few"):
        profile("int4:128 --conv 1x3x9x9:5x1x1")


def test_each_timed_call_reads_other_memory(monkeypatch):
    monkeypatch.setattr(operands, "_MOST_COPIES", 2048)
    monkeypatch.setattr("fewbits._bench.harness.COLD_BYTES", 1 << 20)
    cells = {"n": 256, "k": 256, "experts": 8, "weights": fb.scheme("int8:row")}
    calls = operands.Operands(columns.workload_of(cells, (), ""), 2, "cpu").cold_arguments()
    read = [
        (call["b"].data_ptr(), expert)
        for call in calls
        for expert in call["offsets"].diff(prepend=torch.zeros(1)).nonzero().flatten().tolist()
    ]
    assert len(set(read)) == len(read) == 2 * len(calls) >= (1 << 20) // (256 * 260)


WORK = """\
name,m,n,k,experts,weights,input,dtype,bias,prequantized,image,filters,stride,padding,groups
floats,33,48,80,,,,float32,yes
weights only,3,64,256,,int4:128
fp8,40,64,256,,e4m3:row,e4m3:row,,yes
codes,40,64,256,,int8:row,int8:row,float16,,yes
experts,21,64,128,4,int4:32,,,yes
few rows,2,64,128,5,int4:32
image,,,,,int8:row,uint8:zp,,yes,,2x32x9x9,32x3x3,2,1
depthwise,,,,,,,,,,2x16x9,16x3,,same,16
"""


def test_every_kind_of_work_is_right_and_can_be_read_back(profile, device, tmp_path):
    (tmp_path / "work.csv").write_text(WORK)
    found = profile("--csv work.csv --json --output out.csv --plot roofline.png", device)
    assert len(found["results"]) == 8
    assert all(0 < row["error"] <= 1 and row["roofline"] > 0 for row in found["results"])
    assert [x["name"] for x in csv_rows("out.csv")] == [x["name"] for x in csv_rows("work.csv")]
    again = profile("--csv out.csv --json --output out.json", device)
    assert described(again) == described(found)
    assert json.loads((tmp_path / "out.json").read_text()) == again


@pytest.mark.parametrize(
    "flags",
    ["q4_k", "nf4 --dtype float16", "int4:32:had32 --input int8:32:had32", "hif4 --input hif4"],
)
def test_kernels_that_round_their_operands_are_within_the_bound(flags, profile, device):
    found = profile(f"{flags} --shape 64x512 --rows 48 --json", device)
    assert 0 < found["results"][0]["error"] < 1


@pytest.mark.parametrize("flags", ["int8:row --input uint8:zp", "none"])
def test_a_transposed_convolution_is_checked_and_counted(flags, profile, device):
    text = "2x16x5x5:8x3x3:stride=2:padding=1:groups=2:output_padding=1x0:transposed=yes"
    workload = columns.workload_of(columns.convolution(text), (), "")
    assert columns.size_text(workload, 1) == text and workload.result_shape(1) == (2, 8, 10, 9)
    assert operands.operations(workload, 1) == 2 * (2 * 16 * 5 * 5) * (4 * 3 * 3)
    profile(f"{flags} --bias --conv {text}", device)
    with pytest.raises(ValueError, match="output_padding is for a transposed convolution"):
        columns.workload_of(columns.convolution("2x16x5x5:8x3x3:output_padding=1"), (), "")


def test_the_table_has_a_row_for_each_scheme_and_range(profile):
    table = profile("int8:row nvfp4 --shape 32x64 --rows 3-20 1 --conv 1x16x5x5:8x3x3:stride=2")
    heading, *rows = table.split("\n\n")[0].splitlines()
    assert re.search(r"time +torch +speedup +TFLOP/s +GB/s +roofline", heading)
    sizes = [f"{m}x32x64" for m in (4, 8, 16, 20, 1)] * 2 + ["1x16x5x5:8x3x3:stride=2"] * 2
    assert [row.split()[0] for row in rows] == sizes
    assert "may have stayed in cache" in table


@pytest.mark.parametrize("fault", ["one element", "the end of K", "NaN"])
def test_a_wrong_kernel_is_reported_and_not_timed(fault, profile, monkeypatch):
    real = fb.gemm.Gemm.__call__

    def faulty(plan, a, b, **keywords):
        if len(a) == 8 and fault == "the end of K":
            return real(plan, torch.nn.functional.pad(a[:, :-32], (0, 32)), b, **keywords)
        y = real(plan, a, b, **keywords)
        if len(a) == 8:
            y[5, 7] += 20 if fault == "one element" else torch.nan
        return y

    monkeypatch.setattr(fb.gemm.Gemm, "__call__", faulty)
    with pytest.raises(ValueError, match=r"(?s)1 of 2 kernels gave a wrong.*8x64x8192.*WRONG"):
        profile("int4:128 --shape 64x8192 --rows 1 8 --output out.csv --plot a.svg")
    found = [(row["is_right"], bool(row["microseconds"])) for row in csv_rows("out.csv")]
    assert found == [("yes", True), ("no", False)]


def test_a_models_layers_are_taken_once_each(profile, tmp_path):
    tiny("mixtral", torch.float16, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    found = profile("int4:32 --input int8:row --model model --skip lm_head --rows 6 --json")
    keys = ("name", "n", "k", "experts", "input", "dtype")
    assert [tuple(map(row.get, keys)) for row in found["results"]] == [
        ("model.layers.0.self_attn.q_proj and 3 more", 64, 64, None, "int8:row", "float16"),
        ("model.layers.0.self_attn.k_proj and 3 more", 32, 64, None, "int8:row", "float16"),
        ("model.layers.0.mlp.experts.gate_up_proj and 1 more", 192, 64, 3, "int8:row", "float16"),
        ("model.layers.0.mlp.experts.down_proj and 1 more", 64, 96, 3, "int8:row", "float16"),
    ]
    with pytest.raises(ValueError, match="give a SCHEME"):
        profile("--model model")


def test_a_quantized_folder_with_transposed_weights(profile, tmp_path):
    fb.nn.convert(model := tiny("gpt2"), {"c_fc": "int4:32"})
    fb.nn.write_checkpoint(model, tmp_path / "model")
    found = profile("--model model --rows 2 --json --output out.csv")
    (row,) = found["results"]
    assert (row["n"], row["k"], row["weights"], row["bias"]) == (256, 64, "int4:32", True)
    assert described(profile("--csv out.csv --json")) == described(found)
    with pytest.raises(ValueError, match="quantized already"):
        profile("int8 --model model --skip attn c_proj wte wpe")


def test_names_stay_text(profile, tmp_path):
    names = ["=1+1", r"_$\oops{$", "clear\x1b[2J"]
    (tmp_path / "a.csv").write_text("name,m,n,k\n" + "".join(f"{x},1,8,8\n" for x in names))
    table = profile("--csv a.csv --output out.csv --plot a.svg")
    assert "\x1b" not in table and names[1] in table
    assert names[1] in (tmp_path / "a.svg").read_text()
    assert [row["name"] for row in csv_rows("out.csv")] == ["'=1+1", names[1], r"clear\x1b[2J"]


def test_every_bad_row_is_named_before_anything_runs(profile, nothing_runs, tmp_path):
    rows = ["1,8,8", "1,8", "1,8,8,7x7x7", "1,2000000000,2000000", "1,8,8,,1x8x4x4", "1,8,x"]
    (tmp_path / "a.csv").write_text("\n".join(["m,n,k,tile,image", *rows]))
    with pytest.raises(ValueError) as caught:
        profile("--csv a.csv")
    causes = ("k is missing", "works", "takes about", "for a convolution", "k is 'x'")
    for line, (message, cause) in enumerate(
        zip(str(caught.value).splitlines(), causes, strict=True), 3
    ):
        assert f"'a.csv', line {line}: " in message and cause in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output mine.csv", "--output is 'mine.csv', which exists and is no file of results"),
        ("--csv mine.csv --output link.csv", "and so is --csv"),
        ("--output out.txt", "must end in: csv, json"),
        ("--output nowhere/out.csv", "is in none"),
        ("--plot mine.csv", "must end in: png"),
        ("--save-tuning a.json", "needs --tune"),
        ("--tune", "--tune needs a GPU"),
        ("--prequantized", "prequantized needs a scheme"),
        ("--stages 99", "--shape 4096x4096: .*stages"),
        ("--family nothing", "family is 'nothing'"),
        ("--rows 2000000000", "takes about .* TB, but cpu has"),
        ("--csv empty.csv", "has no rows"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(
    flags, message, profile, nothing_runs, tmp_path
):
    (tmp_path / "mine.csv").write_text(text := "n,k\n8,8\n")
    (tmp_path / "empty.csv").write_text("n,k\n")
    (tmp_path / "link.csv").symlink_to("mine.csv")
    with pytest.raises(ValueError, match=message):
        profile(f"int8:row {flags}")
    assert (tmp_path / "mine.csv").read_text() == text


def test_the_file_in_the_manual_is_read():
    page = (Path(__file__).parents[2] / "docs" / "profiler.md").read_text(encoding="utf-8")
    rows = sheets.read(re.findall(r"```text\n(.*?)```", page, re.DOTALL)[0])
    found = [columns.workload_of(cells, (), "") for _, cells in rows]
    assert [each.depth for each in found] == [4096, 14336, 64 * 9]
    profiler.Profiler("cpu", 1, False).check(found[1])


def test_its_own_files_are_replaced(profile):
    for rows in (1, 2):
        profile(f"--shape 8x8 --rows {rows} --output out.csv --plot a.png")
    assert [row["m"] for row in csv_rows("out.csv")] == ["2"]


@pytest.mark.parametrize(
    ("a", "b", "m", "arch", "math"),
    [
        (BF16, "int4:128", 64, 90, "bfloat16"),
        (torch.float16, "int4:128", 1, 90, "float16"),
        ("int8:row", "int4:row", 64, 90, "int8"),
        ("e4m3:row", "e4m3:row", 64, 90, "fp8"),
        ("e4m3:row", "e4m3:row", 64, 80, "float16"),
        (torch.float32, torch.float32, 1, 90, "float32"),
    ],
)
def test_the_ceiling_is_that_of_the_kernels_instruction(a, b, m, arch, math):
    kernel = fb.gemm.Gemm(a, b, torch.float32, arch=arch).kernel((m, 1024, 1024))
    assert roofline.math_of(kernel) == math


def test_the_written_choices_give_each_candidate_again():
    size, scheme = (256, 512, 512), fb.scheme("e4m3:row")
    workload = columns.workload_of({"n": 512, "k": 512, "weights": scheme, "input": scheme}, (), "")
    kernels = workload.plan().candidates(size)[::25]
    text = sheets.written([columns.cells_of(profiler._pinned(workload, x), 256) for x in kernels])
    rows = [cells for _, cells in sheets.read(text.replace("\r\n", "\n"))]
    assert [columns.workload_of(x, (), "").plan().kernel(size) for x in rows] == kernels
    assert len(kernels) > 1 and list(_cli.profile._CHOICES) == list(columns.CHOICES)


def test_candidates_are_timed_and_a_choice_is_kept(profile, cuda):
    work = "int8:row --input int8:row --shape 256x512 --rows 64 --json"
    rows = profile(f"{work} --conv 2x64x9x9:64x3x3 --candidates 3", cuda)["results"]
    assert len({json.dumps(each) for each in described({"results": rows})}) == 6
    assert all(row["is_right"] and row["math"] == "int8" for row in rows[:3])
    fixed = f"{work} --family mma.sync --tile 64x64x64 --split-k 1 --stream-k no"
    with records.set_aside():
        (tuned,) = profile(f"{fixed} --tune --save-tuning a.json", cuda)["results"]
    with open("a.json") as file:
        (record,) = json.load(file)["records"]
    assert (tuned["tile"], tuned["stages"]) == ("64x64x64", record["choices"]["stages"])
