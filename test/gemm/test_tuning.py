"""Tuning, and the files that carry its choices."""

import json
import warnings

import pytest
import torch
from hypothesis import given, settings, strategies as st

import fewbits as fb
from fewbits.gemm import Gemm, _ahead
from fewbits.gemm._gpu import records
from gemm.products import assert_exact, exact, planned, wide

BF16 = torch.bfloat16
ROW = "int8:row"
PLAN = Gemm(ROW, ROW, BF16)
RECORD = {
    **{"chip": "NVIDIA H100", "arch": 90, "m": [200, 600], "n": 1024, "k": 2048},
    **{"a": ROW, "b": ROW, "d": "bf16", "layouts": "row column row"},
    "choices": {"family": "mma.sync", "tile": [64, 128, 64], "stages": 5},
    "microseconds": 12.5,
}


@pytest.fixture(autouse=True)
def own_records():
    with records.set_aside():
        yield
    _ahead.forget_plans()


def write(path, *entries, encoding="utf-8"):
    lines = ",\r\n".join(map(json.dumps, entries))
    path.write_bytes(f'{{"fewbits_tuning": 1, "records": [\r\n{lines}]}}'.encode(encoding))
    return path


def family_at(m, plan=PLAN):
    return plan.kernel((m, 1024, 2048)).name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_serves_its_problem_in_its_range(tmp_path, encoding):
    assert fb.load_tuning(write(tmp_path / "a.json", RECORD, encoding=encoding)) == 1
    kernel = PLAN.kernel((512, 1024, 2048))
    assert (tuple(kernel.tile), kernel.stages, kernel.seconds) == ((64, 128, 64), 5, None)
    assert "line 2 of 'a.json' chose this configuration" in kernel.notes
    assert PLAN.candidates((512, 1024, 2048))[0] == kernel
    found = [family_at(m) for m in (192, 200, 600, 641)]
    assert found == ["wgmma", "mma.sync", "mma.sync", "wgmma"]
    assert PLAN.kernel((512, 1024, 4096)).name == "wgmma"
    for other in ({"stages": 3}, {"activation": "relu"}, {"layout_d": fb.ColumnMajor}):
        assert family_at(512, Gemm(ROW, ROW, BF16, **other)) == "wgmma"


def test_loading_changes_the_calls_that_were_planned_before(tmp_path, gpu):
    x, w = exact(ROW, (200, 128), gpu), exact(ROW, (64, 128), gpu, 1)
    fb.linear(x, w, out_dtype=BF16)
    chip = torch.cuda.get_device_name() if gpu == "cuda" else "any"
    fb.load_tuning(write(tmp_path / "a.json", RECORD | {"n": 64, "k": 128, "chip": chip}))
    assert not _ahead.cache.plans
    assert fb.explain(fb.linear, x, w, out_dtype=BF16).startswith("mma.sync")
    assert_exact(fb.linear(x, w, out_dtype=BF16), wide(x) @ wide(w).t())


def test_a_later_record_has_precedence_and_saving_keeps_that(tmp_path):
    later = RECORD | {"m": 256, "choices": {"family": "general"}}
    fb.load_tuning(write(tmp_path / "a.json", RECORD, later))
    assert fb.save_tuning(tmp_path / "b.json") == 2
    assert len((tmp_path / "b.json").read_text().splitlines()) == 4
    with records.set_aside():
        assert family_at(256) == "wgmma"
        fb.load_tuning(tmp_path / "b.json")
        assert (family_at(256), family_at(512)) == ("general", "mma.sync")


def test_a_record_that_no_longer_fits_is_skipped_with_a_note(tmp_path):
    free = PLAN.kernel((512, 1024, 2048))
    fb.load_tuning(write(tmp_path / "a.json", RECORD | {"choices": {"stages": 99}}))
    kernel = PLAN.kernel((512, 1024, 2048))
    assert kernel == free and kernel.seconds is None
    assert "line 2 of 'a.json' is skipped" in kernel.notes[-1] and "99 stages" in kernel.notes[-1]


def test_a_record_of_another_chip_is_skipped_with_a_note(tmp_path, cuda):
    fb.load_tuning(write(tmp_path / "a.json", RECORD | {"chip": "Another card"}))
    kernel = PLAN.kernel(exact(ROW, (256, 2048), cuda), exact(ROW, (1024, 2048), cuda).t())
    assert kernel.name == "wgmma" and "it is for the Another card" in kernel.notes[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m": [9, 3]}, "the largest m"),
        ({"m": "all"}, "the least m"),
        ({"k": "2048"}, "k is '2048'"),
        ({"rows": 3}, "has 'rows'"),
        ({"choices": {"warps": 4}}, "has 'warps'"),
        ({"choices": {"tile": [1, 2]}}, "tile"),
        ({"choices": {"swizzle": "__class__"}}, "swizzle is '__class__'"),
        ({"choices": None}, "choices is None"),
        ({"d": "bfloat16"}, "must have 'bf16'"),
        ({"a": "nonsense"}, "no type or scheme"),
        ({"layouts": "row col row"}, "layouts must be"),
        ({"arch": 91}, "arch is 91"),
        ({"microseconds": -1}, "must be positive"),
    ],
    ids=str,
)
def test_a_bad_record_is_named_by_its_line_and_the_others_count(tmp_path, change, message):
    with pytest.warns(UserWarning, match=f"line 3 of 'a.json'.*{message}"):
        assert fb.load_tuning(write(tmp_path / "a.json", RECORD, RECORD | change)) == 1
    assert family_at(512) == "mma.sync"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fewbits_tuning": 1,\n"records": [}', "line 2"),
        ('{"model_type": "llama"}', "no file of tuned choices"),
        ('{"fewbits_tuning": 2, "records": []}', "version 2"),
        ("[" * 100_000, "not JSON"),
    ],
    ids=range(4),
)
def test_another_file_is_neither_loaded_nor_replaced(tmp_path, text, message):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        fb.load_tuning(path)
    with pytest.raises(FileExistsError, match="not replaced"):
        fb.save_tuning(path)
    assert path.read_text() == text


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 300) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("x"), inner),
    max_leaves=4,
)
CHOICES = st.dictionaries(st.sampled_from(sorted(PLAN.kernel().choices)), VALUES, max_size=2)


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(sorted(RECORD)), VALUES, max_size=1), CHOICES)
def test_no_record_fails_a_call(tmp_path_factory, change, choices):
    folder = tmp_path_factory.mktemp("records")
    with records.set_aside(), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        count = fb.load_tuning(write(folder / "a.json", RECORD | {"choices": choices} | change))
        assert count + len(warned) == 1
        assert str(PLAN.kernel((512, 1024, 2048)))
        assert fb.save_tuning(folder / "b.json") == fb.load_tuning(folder / "b.json") == count


def test_the_store_keeps_the_times_for_other_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path / "store"))
    monkeypatch.setattr(records, "chip_name", lambda chip, index: "NVIDIA H100")
    size = (300, 1024, 2048)
    rivals = planned(PLAN, size).rivals()
    with records.set_aside(is_stored=True):
        rivals[0].remember(list(zip(rivals, [3e-6, 1e-6, 2e-6], strict=False)))
    with records.set_aside(is_stored=True):
        kernels = PLAN.candidates(size)
        assert [each.seconds for each in kernels[:4]] == [1e-6, 2e-6, 3e-6, None]
        assert kernels[:3] == [rivals[index].kernel() for index in (1, 2, 0)]
        assert fb.save_tuning(tmp_path / "a.json") == 1
    (saved,) = json.loads((tmp_path / "a.json").read_text())["records"]
    assert (saved["m"], saved["b"], saved["microseconds"]) == ([257, 320], ROW, 1.0)


def test_tuning_times_its_candidates_and_serves_linear(cuda, capfd):
    a, b = exact(ROW, (200, 1024), cuda), exact(ROW, (384, 1024), cuda, 1)
    out = torch.zeros(200, 384, dtype=BF16, device=cuda)
    tuned = PLAN.tune(a, b.t(), out=out, candidates=6, progress=True)
    assert not out.any() and "timing" in capfd.readouterr().err
    times = [each.seconds for each in PLAN.candidates(a, b.t()) if each.seconds]
    assert len(times) == 6 and times == sorted(times) and tuned.seconds == times[0]
    assert "tune() chose" in fb.explain(fb.linear, a, b, out_dtype=BF16)
    assert_exact(PLAN(a, b.t()), wide(a) @ wide(b).t())


def test_tuning_takes_whole_calls_and_convolutions(cuda):
    x, w = exact(BF16, (2, 512), cuda), exact("int4:128", (256, 512), cuda, 1)
    plan = Gemm(ROW, "int4:128", "int8:row", activation="relu")
    before = plan(x, w.t(), in_scheme=ROW)
    assert plan.tune(x, w.t(), in_scheme=ROW, candidates=3).seconds > 0
    assert (wide(plan(x, w.t(), in_scheme=ROW)) - wide(before)).abs().max() <= before.scale.max()
    image, filters = exact(BF16, (2, 32, 9, 9), cuda), exact(BF16, (16, 32, 3, 3), cuda, 1)
    conv = fb.conv.Conv(BF16, BF16, torch.float32)
    assert conv.tune(image, filters, padding=1, candidates=3).seconds > 0
    expected = torch.nn.functional.conv2d(wide(image), wide(filters), padding=1)
    assert_exact(conv(image, filters, padding=1), expected)
