"""The disk store under fire: whatever its state, a call gives what a fresh compile would."""

import errno
import fcntl
import functools
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import fewbits as fb
from fewbits import _cli, _native
from fewbits._runtime import compiler, nvrtc, store
from processes import give_up_root, in_child, together

SOURCE = '#include "numeric/prelude.h"\nextern "C" __global__ void one(int* x) { *x = 1; }\n'
KEY = store.key_of("key")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    fresh()
    monkeypatch.setenv("FEWBITS_CACHE_DIR", str(tmp_path / "store"))
    monkeypatch.delenv("FEWBITS_CACHE_SHARED", raising=False)
    monkeypatch.setattr(store, "_warned", set())
    return tmp_path / "store"


@functools.cache
def fresh(source=SOURCE, target="sm_90a"):
    with mock.patch.dict(os.environ, FEWBITS_CACHE_DIR="off"):
        return compiler.compile_kernel(source, target).image


def compiles(source=SOURCE, target="sm_90a"):
    """Whether the call compiled, once its kernel is known to be right."""
    expected, before = fresh(source, target), fb.kernel_store_counts()
    assert compiler.compile_kernel(source, target).image == expected
    hits, misses, compiled = (a - b for a, b in zip(fb.kernel_store_counts(), before, strict=True))
    assert (hits + misses, misses) == (1, compiled)
    return compiled


def twice():
    """What two calls compile, and their warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        return [compiles(), compiles()], [str(warning.message) for warning in seen]


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2, follow_symlinks=False)


def test_sixteen_cold_processes_race_for_one_key(folder):
    assert set(together(*[compiles] * 16)) <= {0, 1}
    assert (len(names(folder)), compiles()) == (1, 0)


def test_a_reader_never_sees_a_mix_of_two_writes():
    payloads = [bytes([n]) * (100_000 + n) for n in range(4)]

    def churn(payload):
        found = []
        for _ in range(20):
            store.write(KEY, payload)
            found.append(store.read(KEY) in payloads)
        return all(found)

    assert together(*[functools.partial(churn, payload) for payload in payloads]) == [True] * 4


def test_a_kill_before_any_system_call_of_a_write(folder):
    def write_until(last):
        calls = itertools.count()

        def watch(_, event, function):
            acts = event == "c_call" and function.__name__ in (
                *("mkdir", "open", "write", "__exit__", "replace", "unlink", "scandir"),
            )
            if acts and next(calls) == last:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(watch)
        store.write(KEY, b"old" * 9999)

    found = set()
    for last in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        if in_child(write_until, last) is None:
            break
        found.add(store.read(KEY))
        store.write(KEY, b"new")
        assert store.read(KEY) == b"new"
    assert found == {None, b"old" * 9999}


def test_a_kill_in_mid_write_leaves_a_file_that_is_swept_later(folder):
    def die_after_1000_bytes():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        compiles()

    assert in_child(die_after_1000_bytes) == signal.SIGXFSZ
    (partial,) = folder.iterdir()
    assert ((partial / "draft").stat().st_size, twice()) == (1000, ([1, 0], []))
    assert partial.exists()
    aged(partial, 7200)
    store.write(KEY, b"")
    assert not partial.exists()


def test_locks_that_others_hold_mean_nothing(folder):
    compiles()
    held = [os.open(path, os.O_RDONLY) for path in (folder, *folder.iterdir())]
    for descriptor in held:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    assert in_child(lambda: (compiles(), compiles(target="sm_80"))) == (0, 1)
    for descriptor in held:
        os.close(descriptor)


def test_the_folder_is_deleted_during_a_run(folder):
    def use():
        warnings.simplefilter("ignore")
        found = set()
        for _ in range(200):
            store.write(KEY, b"payload")
            found.add(store.read(KEY))
        return found - {None, b"payload"}

    def delete():
        for _ in range(200):
            shutil.rmtree(folder, ignore_errors=True)
            time.sleep(1e-4)

    assert together(use, use, delete) == [set(), set(), None]
    assert twice()[0] == [1, 0]


@pytest.mark.filterwarnings("ignore:fewbits")
@pytest.mark.parametrize(
    "call", ["open", "fstat", "read", "utime", "mkdir", "replace", "unlink", "scandir"]
)
def test_any_system_call_may_fail_as_on_a_network(call):
    store.write(KEY, b"old")
    with mock.patch.object(os, call, side_effect=OSError(errno.ESTALE, "Stale file handle")):
        assert store.read(KEY) in (None, b"old")
        assert compiles() == 1


def flipped(place):
    return lambda data: data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "cut in its header": lambda data: data[:50],
    "cut": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "zeroed": lambda data: bytes(len(data)),
    "another version": flipped(14),
    "another key": flipped(20),
    "another length": flipped(55),
    "another checksum": flipped(60),
    "altered": flipped(2000),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_replaced(folder, damage):
    compiles()
    (entry,) = folder.iterdir()
    entry.write_bytes(DAMAGE[damage](entry.read_bytes()))
    assert (twice(), names(folder)) == (([1, 0], []), [entry.name])


@pytest.mark.parametrize("kind", ["pipe", "device", "loop", "huge", "another entry", "folder"])
def test_something_else_in_an_entrys_place(folder, kind):
    compiles()
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.unlink()
    if kind == "pipe":
        os.mkfifo(entry)
    elif kind in ("device", "loop"):
        entry.symlink_to("/dev/zero" if kind == "device" else entry)
    elif kind == "huge":
        entry.write_bytes(whole)
        os.truncate(entry, 1 << 38)
    elif kind == "folder":
        entry.mkdir()
    else:
        compiles(target="sm_80")
        next(folder.iterdir()).rename(entry)
    assert in_child(twice)[0] == [1, kind == "folder"]


def test_an_image_that_the_driver_refuses_is_compiled_again_once(monkeypatch):
    compiles()
    runtime, refusal = _native.runtime, RuntimeError("device kernel image is invalid")
    monkeypatch.setattr(runtime, "gpu", lambda _: mock.Mock(capability=90))
    monkeypatch.setattr(
        runtime, "Kernel", mock.Mock(side_effect=[refusal, "loaded", *[refusal] * 9])
    )
    before = fb.kernel_store_counts().compiles
    assert compiler.load_kernel(SOURCE, 0, fb.CompileCache()) == "loaded"
    with pytest.raises(RuntimeError, match="image is invalid"):
        compiler.load_kernel(SOURCE, 0, fb.CompileCache())
    assert (fb.kernel_store_counts().compiles - before, runtime.Kernel.call_count) == (2, 4)


def test_a_failed_compile_raises_with_the_log_and_stores_nothing(folder):
    with pytest.raises(RuntimeError, match='"nonsense" is undefined'):
        compiler.compile_kernel(SOURCE.replace("= 1", "= nonsense"), "sm_90a")
    assert not folder.exists()
    # A fork would wait for a compile that still counted as running.
    assert in_child(compiles) == 1


def test_the_key_has_all_that_decides_the_image():
    assert [compiles(), compiles()] == [1, 0]
    assert compiles(SOURCE.replace("= 1", "= 2")) == compiles(target="sm_90") == 1
    for owner, name, value in (
        (nvrtc.nvrtc(), "identity", "another compiler"),
        (compiler, "__version__", "another fewbits"),
        (compiler, "_OPTIONS", (*compiler._OPTIONS, "-DOTHER")),
    ):
        with mock.patch.object(owner, name, value):
            before = fb.kernel_store_counts().compiles
            compiler.compile_kernel(SOURCE, "sm_90a")
            assert fb.kernel_store_counts().compiles == before + 1
    assert store.key_of("ab", "c") != store.key_of("a", "bc")


def test_a_moved_install_hits_and_a_changed_header_misses(folder, tmp_path):
    nested = SOURCE.replace("prelude.h", "lanes.h")
    compiles(), compiles(nested)
    moved = shutil.copytree(Path(fb.__file__).parent, tmp_path / "moved" / "fewbits")
    script = f"""
import os, pathlib, sys
before = set(pathlib.Path().rglob("*"))
import fewbits as fb
assert fb.__file__ == {str(moved / "__init__.py")!r} and set(pathlib.Path().rglob("*")) == before
from fewbits._runtime import compiler, nvrtc
assert nvrtc.nvrtc.cache_info().currsize == 0
for source in {SOURCE!r}, {nested!r}:
    compiler.compile_kernel(source, "sm_90a")
print(*fb.kernel_store_counts())

header = pathlib.Path(fb.__file__).parent / "include" / "numeric" / "prelude.h"
old = header.stat()
header.write_text(header.read_text().replace("lane by lane", "LANE BY LANE"))
os.utime(header, ns=(old.st_atime_ns, old.st_mtime_ns))
compiler._header.cache_clear()
compiler.compile_kernel({nested!r}, "sm_90a")
print(*fb.kernel_store_counts())"""
    environment = os.environ | {"PYTHONPATH": str(moved.parent), "HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-Bc", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert done.stdout == b"2 0 0\n2 1 1\n", done.stderr.decode()


def test_a_full_disk(folder):
    def with_room_for_1000_bytes():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        return twice()

    counts, (warning,) = in_child(with_room_for_1000_bytes)
    assert (counts, names(folder)) == ([1, 1], [])
    assert f"cannot write to {folder}" in warning


def test_a_read_only_store_is_still_read(folder):
    def as_a_user():
        os.chdir(folder)
        os.environ["FEWBITS_CACHE_DIR"] = "."
        give_up_root()
        with pytest.warns(match="Permission denied") as seen:
            found = [compiles(target=target) for target in ("sm_90a", "sm_80", "sm_80", "sm_90")]
        return found, len(seen), store.fault(Path())

    compiles(target="sm_90"), fresh(SOURCE, "sm_80")
    (unreadable,) = folder.iterdir()
    compiles()
    for entry in folder.iterdir():
        entry.chmod(0 if entry == unreadable else 0o444)
    folder.chmod(0o555)
    assert in_child(as_a_user) == ([0, 1, 1, 1], 1, ". is read-only")
    folder.chmod(0o700)


def test_a_warning_that_is_an_error_fails_no_call(folder, capsys):
    folder.touch()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert compiles() == 1
    assert "cannot write" in capsys.readouterr().err


def test_where_the_store_is(monkeypatch, tmp_path):
    monkeypatch.setenv("FEWBITS_CACHE_DIR", "OFF")
    assert (store.directory(), twice()) == (None, ([1, 1], []))
    monkeypatch.delenv("FEWBITS_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert store.directory() == tmp_path / "fewbits"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert store.directory() == tmp_path / ".cache" / "fewbits"
    monkeypatch.delenv("HOME")
    with mock.patch("pwd.getpwuid", side_effect=KeyError):
        assert (store.directory(), twice()) == (None, ([1, 1], []))
        monkeypatch.setenv("FEWBITS_CACHE_DIR", "~/kernels")
        assert store.directory() is None


def test_what_it_makes_is_private_whatever_the_umask(folder):
    def write():
        os.umask(0)
        os.environ["FEWBITS_CACHE_DIR"] = str(folder / "inner")
        compiles()

    in_child(write)
    modes = [path.stat().st_mode & 0o777 for path in (folder, *sorted(folder.rglob("*")))]
    assert modes == [0o700, 0o700, 0o644]


def test_what_others_can_write_is_used_only_by_choice(folder, monkeypatch):
    compiles()
    (entry,) = folder.iterdir()
    entry.chmod(0o666)
    assert twice() == ([1, 0], [])
    folder.chmod(0o770)
    counts, (warning,) = twice()
    assert (counts, "others can write" in warning) == ([1, 1], True)
    monkeypatch.setenv("FEWBITS_CACHE_SHARED", "1")
    assert (compiles(), compiles(target="sm_80"), folder.stat().st_mode & 0o777) == (0, 1, 0o770)


@pytest.mark.parametrize("bound", ["bytes", "entries"])
def test_the_least_recently_used_are_evicted(bound, folder, monkeypatch):
    keys = [store.key_of(str(n)) for n in range(5)]
    if bound == "bytes":
        monkeypatch.setenv("FEWBITS_CACHE_LIMIT", "3.5 KiB")
    else:
        monkeypatch.setattr(store, "MOST_ENTRIES", 3)
    for age, key in zip((30, 20, 10), keys, strict=False):
        store.write(key, bytes(1000))
        aged(folder / f"{key.hex()}.entry", age)
    store.read(keys[0])
    for key in keys[3:]:
        store.write(key, bytes(1000))
    assert [store.read(key) is not None for key in keys] == [True, False, False, True, True]


def test_the_limit_is_read_as_people_write_it(monkeypatch):
    for text, count in {
        "0": 0,
        "500": 500,
        "2k": 2000,
        " 1.5GB": 1_500_000_000,
        "1.5gib": 3 << 29,
        "8 MiB": 8 << 20,
    }.items():
        monkeypatch.setenv("FEWBITS_CACHE_LIMIT", text)
        assert store.byte_limit() == count
    monkeypatch.setenv("FEWBITS_CACHE_LIMIT", "lots")
    with pytest.warns(match="'lots', not a size"):
        assert store.byte_limit() == store.DEFAULT_BYTE_LIMIT


@pytest.mark.parametrize("how", ["evict", "clear"])
def test_only_its_own_files_are_removed(how, folder, tmp_path, monkeypatch):
    compiles()
    own, precious = "ab" * 32 + ".entry", tmp_path / "precious"
    precious.write_text("kept")
    (folder / own).symlink_to(precious)
    (folder / own.replace("b", "c")).mkdir()
    (folder / own.replace("b", "c") / own).touch()
    others = ["notes.entry", own + ".bak", "x.partial", own.replace("b", "c")]
    for name in others:
        (folder / name).touch()
        aged(folder / name, 10**6)
    if how == "clear":
        assert _cli.main(["cache", "clear"]) == 0
    else:
        monkeypatch.setenv("FEWBITS_CACHE_LIMIT", "0")
        assert compiles(target="sm_80") == 1
    assert (names(folder), precious.read_text()) == (sorted(others), "kept")


def test_a_fork_while_another_thread_compiles():
    done = threading.Event()

    def keep_compiling():
        while not done.is_set():
            nvrtc.nvrtc().compile(SOURCE.partition("\n")[2], {}, ["--gpu-architecture=sm_80"])

    def compile_anew():
        return compiler.compile_kernel(SOURCE, "sm_90a", reuse=False).image

    thread = threading.Thread(target=keep_compiling)
    thread.start()
    try:
        for _ in range(8):
            assert in_child(compile_anew) == fresh()
    finally:
        done.set()
        thread.join()


def test_the_command_warms_shows_and_clears(folder, capsys):
    def says(line):
        status = _cli.main(["cache", *line.split()])
        return status, "".join(capsys.readouterr())

    assert "0 of 4096 entries" in says("")[1]
    assert not folder.exists()
    warm = "warm BF16 --arch SM_80 --shape 64X64 --rows 1"
    assert says(warm) == (0, "rows: 1\n5 kernels for sm_80: 5 compiled, the rest were there\n")
    assert "0 compiled" in says(warm)[1]
    shown = json.loads(says("--json")[1])
    assert (shown["entries"], shown["fault"]) == (5, None)
    assert shown["bytes"] == sum(path.stat().st_size for path in folder.iterdir())
    assert ("removed 5 files" in says("clear")[1], names(folder)) == (True, [])
    folder.chmod(0o777)
    assert says(warm)[0] == 1
    assert "others can write" in says("show")[1]


def test_a_warm_store_leaves_a_layer_nothing_to_compile(cuda):
    assert (
        _cli.main(
            [
                "cache",
                "warm",
                "int8:row",
                "--input",
                "int8:row",
                "--shape",
                "256x512",
                "--rows",
                "16",
            ]
        )
        == 0
    )
    _native.runtime.kernel_cache().clear()
    before = fb.kernel_store_counts()
    x, w = (torch.randn(n, 512, dtype=torch.bfloat16, device=cuda) for n in (16, 256))
    fb.linear(fb.quantize(x, "int8:row"), fb.quantize(w, "int8:row"))
    after = fb.kernel_store_counts()
    assert (after.compiles, after.hits > before.hits) == (before.compiles, True)
