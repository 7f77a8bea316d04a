"""save and load."""

import json
import os
import resource
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from hypothesis import given, strategies as st

import fewbits as fb
import strategies
from processes import give_up_root, in_child
from reference import assert_same

DATA = Path(__file__).parents[1] / "data"


def examples():
    """What the stored files of version 1 hold. Never change it."""
    x = ((torch.arange(6 * 40) * 37 % 101 - 47) / 16).view(6, 40)
    tied = fb.quantize(x.bfloat16(), "nvfp4")
    return {
        "plain": x.half(),
        "count": torch.tensor(7),
        "embedding.weight": tied,
        "head.weight": tied,
        "transposed": tied.t(),
        "affine": fb.quantize(x[:, :37], "int3:16:zp:f16"),
        "fractional": fb.quantize(x, "uint4:row", scale=0.5, zero_point=7.25),
        "tiles": fb.quantize(x.t(), "e4m3:16x4"),
        "mx": fb.quantize(x, "mxfp6"),
        "table": fb.quantize(x, "table[-2,0.1,0,3,1]"),
        "hif8": fb.quantize(x, "hif8"),
    }


def assert_equal(loaded, saved):
    assert list(loaded) == list(saved)
    for name, tensor in saved.items():
        twin = loaded[name]
        assert (type(twin), twin.dtype) == (type(tensor), tensor.dtype)
        if isinstance(tensor, fb.QuantizedTensor):
            assert twin.scheme == tensor.scheme
            twin, tensor = twin.dequantize(), tensor.dequantize()
        assert_same(twin, tensor)


def rewritten(path, change):
    """The file with change(header, manifest) applied."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    manifest = json.loads(header["__metadata__"]["fewbits"])
    change(header, manifest)
    header["__metadata__"]["fewbits"] = json.dumps(manifest)
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    return path


@pytest.fixture
def path(tmp_path):
    fb.save(examples(), tmp_path / "mödel 'one'.safetensors")
    return tmp_path / "mödel 'one'.safetensors"


def test_files_of_version_1_still_open(device):
    assert_equal(fb.load(DATA / "version1.safetensors", device), examples())
    assert_equal(
        torch.load(DATA / "version1.pt", weights_only=True, map_location=device), examples()
    )


def version2_examples():
    """What the stored files of version 2 hold. Never change it."""
    x = ((torch.arange(3 * 300) * 37 % 101 - 47) / 16).view(3, 300)
    schemes = ("hif4", "q4_k", "iq4_xs", "q5_1", "nvfp4:had16:seed3", "uint3:4:uint5:8:f16:zp")
    return {scheme: fb.quantize(x, scheme) for scheme in schemes}


def test_files_of_version_2_still_open(device):
    expected = version2_examples()
    assert_equal(fb.load(DATA / "version2.safetensors", device), expected)
    assert_equal(torch.load(DATA / "version2.pt", weights_only=True, map_location=device), expected)


@pytest.mark.parametrize(
    ("scheme", "version"),
    [("nvfp4:mse", 1), ("int3:16:zp", 1), ("hif4", 2), ("int4:had4", 2), ("posit8es1:row", 2)],
)
def test_a_file_has_version_2_only_if_it_needs_it(scheme, version, tmp_path):
    fb.save({"plain": torch.ones(2), "q": fb.quantize(torch.ones(2, 8), scheme)}, tmp_path / "f")
    versions = []
    rewritten(tmp_path / "f", lambda _, manifest: versions.append(manifest["version"]))
    assert versions == [version]


def every_dtype():
    """What version1_dtypes.safetensors holds. Never change it."""
    names = (
        "bool complex64 bfloat16 float16 float32 float64 float4_e2m1fn_x2 float8_e8m0fnu "
        "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
        "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
    )
    data = (torch.arange(48) * 37 % 101).to(torch.uint8).view(3, 16)
    tensors = {}
    for name in names.split():
        tensors[name] = (data % 2 if name == "bool" else data.clone()).view(getattr(torch, name))
        tensors[f"no {name}"] = tensors[name][:0]
    return tensors


@pytest.mark.parametrize("mmap", [False, True])
def test_every_dtype_opens_from_old_files_and_new(mmap, tmp_path):
    fb.save(saved := every_dtype(), tmp_path / "new")
    for path in (DATA / "version1_dtypes.safetensors", tmp_path / "new"):
        loaded = fb.load(path, mmap=mmap)
        assert list(loaded) == list(saved)
        for name, tensor in saved.items():
            assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
            assert loaded[name].view(torch.uint8).equal(tensor.view(torch.uint8))


@pytest.mark.parametrize("mmap", [False, True])
def test_round_trip(path, device, mmap):
    loaded = fb.load(str(path), device=device, mmap=mmap)
    assert {tensor.device.type for tensor in loaded.values()} == {device}
    assert loaded["embedding.weight"] is loaded["head.weight"]
    assert loaded["transposed"].scale.data_ptr() == loaded["head.weight"].scale.data_ptr()
    # Over the very file that it came from.
    fb.save(loaded, path)
    assert_equal(loaded, examples())
    assert_equal(fb.load(path), examples())
    assert os.listdir(path.parent) == [path.name]


def test_awkward_tensors_and_names(tmp_path):
    x = torch.randn(3, 4, 5)
    tensors = {
        "w": fb.quantize(x, "int4:2:zp"),
        "w.codes": x.permute(2, 0, 1),
        "__metadata__": x,
        "": x[1:, ::2],
        "empty": fb.quantize(x[:0], "nvfp4"),
        "none": x[:0],
        "scalar": fb.quantize(x[0, 0, 0], "mxfp4"),
        "rows": fb.quantize(x, "int8:row")[1:],
        "flags": x > 0,
        "column": x[:1, :1, 0].t(),
        "fp8": x.to(torch.float8_e4m3fn),
    }
    fb.save(tensors, tmp_path / "f")
    loaded = fb.load(tmp_path / "f")
    assert_equal(loaded, tensors)
    assert loaded["w.codes"].data_ptr() == loaded["__metadata__"].data_ptr()
    fb.save({}, tmp_path / "f")
    assert fb.load(tmp_path / "f") == {}


def test_the_safetensors_package_agrees(path):
    entries = safetensors.torch.load_file(path)
    assert torch.equal(entries["mx.codes"], examples()["mx"].view(torch.uint8))
    assert torch.equal(entries["plain"], examples()["plain"])
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    theirs = path.with_name("theirs")
    safetensors.torch.save_file(entries, theirs, metadata)
    assert_equal(fb.load(theirs), examples())
    safetensors.torch.save_file({"x": entries["plain"]}, theirs)
    assert_equal(fb.load(theirs), {"x": entries["plain"]})


def test_equal_tensors_give_equal_files(path):
    before = path.read_bytes()
    for _ in range(12):
        fb.save(examples(), path)
        assert path.read_bytes() == before


def test_loaded_tensors_do_not_depend_on_their_file(path):
    loaded = fb.load(path)
    shutil.copyfile(DATA / "version1.pt", path)
    assert_equal(loaded, examples())
    fb.save(examples(), path := path.with_suffix(".pt"))
    torch.save(fb.load(path), path)
    assert_equal(torch.load(path), examples())


@pytest.mark.parametrize("mmap", [False, True])
def test_no_file_stays_open(path, mmap):
    before = len(os.listdir("/dev/fd"))
    kept = [fb.load(path, mmap=mmap) for _ in range(5)]
    assert len(os.listdir("/dev/fd")) <= before
    assert_equal(kept[0], examples())


def test_on_request_it_is_mapped_and_a_write_stays_in_memory(path):
    before, plain = path.read_bytes(), fb.load(path, mmap=True)["plain"]
    if os.path.exists("/proc/self/maps"):
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in lines if path.name in line]
        assert any(int(start, 16) <= plain.data_ptr() < int(end, 16) for start, end in spans)
    plain.zero_()
    assert path.read_bytes() == before


def test_a_failed_save_leaves_the_old_file(path):
    before = path.read_bytes()
    full = OSError(28, "No space left on device")
    with mock.patch("os.fsync", side_effect=full), pytest.raises(OSError, match=r"No space.*mödel"):
        fb.save({"x": torch.ones(3)}, path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


def test_a_file_that_is_too_large_is_named(path):
    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(OSError, match=r"File too large.*mödel"):
            fb.save({"x": torch.ones(1000)}, path)

    in_child(save)
    assert_equal(fb.load(path), examples())
    assert os.listdir(path.parent) == [path.name]


def test_permissions_are_those_of_writing_in_place(tmp_path):
    def save():
        os.chdir(tmp_path)
        os.umask(0o027)
        fb.save({}, "new")
        Path("private").touch(0o600)
        seen = []
        with mock.patch("os.fsync", lambda _: seen.extend(p.stat() for p in Path().glob(".*"))):
            fb.save({"x": torch.ones(1)}, "private")
        return [each.st_mode & 0o777 for each in (os.stat("new"), *seen, os.stat("private"))]

    assert in_child(save) == [0o640, 0o700, 0o600]


def test_a_file_that_may_not_be_written_is_not_replaced():
    def save():
        give_up_root()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kept").touch(0o444)
            with pytest.raises(PermissionError, match="kept"):
                fb.save({}, Path(folder, "kept"))

    in_child(save)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (torch.nn.Linear(1, 1), "state_dict"),
        ({"step": 3}, "'step' is int"),
        ({1: torch.ones(1)}, "key 1"),
        ({"\ud800": torch.ones(1)}, "not valid Unicode"),
        ({"w": torch.ones(1, device="meta")}, "'w' is a meta"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, "'w' is torch.complex128"),
        ({"w": torch.ones([1] * 65)}, "'w' is past the limits"),
        ({"w": torch.ones(0, 2**56)}, "'w' is past the limits"),
    ],
)
def test_what_cannot_be_saved(tensors, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        fb.save(tensors, tmp_path / "f")
    assert not os.listdir(tmp_path)


def test_a_pipe_is_neither_waited_for_nor_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for function in (fb.load, lambda path: fb.save({}, path)):
        with pytest.raises(ValueError, match="a pipe or a device"):
            function(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_cut_file(path):
    data = path.read_bytes()
    for length, message in (
        (0, "not a safetensors"),
        (100, "cut short"),
        (-1, "cut short: tensor '"),
    ):
        path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=message):
            fb.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _, m: m.update(version=3), "version 3.*upgrade"),
        (lambda _, m: m["tensors"]["mx"].update(shape=[6, 4000]), r"'mx'.*codes.*\[6, 3000\]"),
        (lambda _, m: m["tensors"]["mx"].update(scheme="e3m2:8:e8m0"), "'mx'.*scales"),
        (lambda _, m: m["tensors"]["mx"].update(scheme="e9m9"), "'mx'.*exp is 9"),
        (lambda _, m: m["tensors"]["mx"].update(order=[0, 0]), "'mx'.*order"),
        (lambda _, m: m["tensors"]["mx"].update(dtype="I8"), "'mx'.*dtype"),
        (
            lambda _, m: m["tensors"]["affine"].pop("zero_points"),
            "'affine'.*zero_points are absent",
        ),
        (lambda h, _: h.update(other=h.pop("mx.scales")), "'mx'.*'mx.scales'.*lacks"),
        (lambda h, _: h["plain"].update(shape=[6, 41]), "'plain'.*needs 492 bytes"),
    ],
)
def test_an_inconsistent_file(path, change, message):
    with pytest.raises(ValueError, match=message):
        fb.load(rewritten(path, change))


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 50)
    | st.integers()
    | st.floats()
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("entry"), inner),
    max_leaves=4,
)


@given(st.data())
@strategies.examples(400)
def test_any_damage_is_refused_or_harmless(tmp_path, data):
    def damage(header, manifest):
        fields = data.draw(
            st.sampled_from([manifest, *manifest["tensors"].values(), *header.values()])
        )
        fields[data.draw(st.sampled_from(sorted(fields)))] = data.draw(JSON)

    (tmp_path / "f").write_bytes((DATA / "version1.safetensors").read_bytes())
    try:
        loaded = fb.load(rewritten(tmp_path / "f", damage))
    except ValueError as error:
        assert "cannot be read" in str(error)
    else:
        quantized = [q for q in loaded.values() if isinstance(q, fb.QuantizedTensor)]
        assert all(q.dequantize(torch.float64).shape == q.shape for q in quantized)


@given(st.data())
@strategies.examples(200)
def test_any_change_to_the_headers_bytes_is_refused_or_harmless(tmp_path, data):
    content = (DATA / "version1.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    start, removed = data.draw(st.integers(8, end - 1)), data.draw(st.integers(0, 3))
    pieces = [b"[" * 5000, b"9" * 5000, b"\\ud800", b"-", b"1e3", b"7", b"0", b":1", b","]
    added = data.draw(st.binary(max_size=3) | st.sampled_from(pieces))
    header = content[8:start] + added + content[start + removed : end]
    (tmp_path / "f").write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
    try:
        loaded = fb.load(tmp_path / "f")
    except ValueError as error:
        assert "cannot be read" in str(error)
    else:
        quantized = [q for q in loaded.values() if isinstance(q, fb.QuantizedTensor)]
        assert all(q.dequantize(torch.float64).shape == q.shape for q in quantized)


def tied_model(seed):
    values = torch.randn(32, 64, generator=torch.Generator().manual_seed(seed))
    model = torch.nn.Sequential(torch.nn.Embedding(32, 64), torch.nn.Linear(64, 32, bias=False))
    weight = torch.nn.Parameter(fb.quantize(values, "int4:32:zp"), requires_grad=False)
    model[0].weight = model[1].weight = weight
    return model


@pytest.mark.parametrize("assign", [False, True])
def test_a_tied_model_comes_back_with_the_same_output(assign, device, tmp_path):
    model, fresh = tied_model(0).to(device), tied_model(1).to(device)
    fb.save(model.state_dict(), tmp_path / "f")
    fresh.load_state_dict(fb.load(tmp_path / "f", device), assign=assign)
    assert fresh[0].weight.data_ptr() == fresh[1].weight.data_ptr() != model[0].weight.data_ptr()
    tokens = torch.arange(32, device=device)
    assert_same(fresh(tokens), model(tokens))
