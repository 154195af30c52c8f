import errno
import fcntl
import os
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from fa_core.backend import compiler as cache
from fa_core.backend import store
from fa_core.cli import main

from . import adder
from .adder import Adder, add_to_ten


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr(adder, "compiled", [])
    return tmp_path / "cache" / "kernels"


def restart():
    cache._loaded.clear()
    adder.compiled.clear()


def test_a_kernel_compiles_once_and_then_loads_from_disk():
    assert [add_to_ten(1), add_to_ten(1), add_to_ten(2)] == [11, 11, 12]
    assert adder.compiled == [Adder(1), Adder(2)]
    assert cache.loaded_kernel_count() == 2
    restart()
    assert [add_to_ten(2), add_to_ten(1)] == [12, 11]
    assert adder.compiled == []


@pytest.mark.slow
def test_twelve_processes_on_an_empty_cache_compile_once(directory):
    command = [sys.executable, adder.__file__]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(12)]
    reports = sorted(process.communicate(timeout=300)[0].split() for process in processes)
    assert reports == [["15", "0"]] * 11 + [["15", "1"]]
    assert sorted(path.suffix for path in directory.iterdir()) == [".lock", ".o"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: b"\xff" + data[1:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt(directory, damage):
    add_to_ten(1)
    (entry,) = directory.glob("*.o")
    entry.write_bytes(damage(entry.read_bytes()))
    for expected_compiles in (1, 0):
        restart()
        assert add_to_ten(1) == 11
        assert len(adder.compiled) == expected_compiles


@pytest.mark.parametrize("part", ["source_digest", "_toolchain"])
def test_other_sources_or_another_toolchain_miss(monkeypatch, part):
    add_to_ten(1)
    restart()
    monkeypatch.setattr(cache, part, lambda *_: "changed")
    assert add_to_ten(1) == 11
    assert len(adder.compiled) == 1


def test_each_target_has_its_own_entry():
    kernels = [cache.Kernel(Adder(1), arch) for arch in ("sm_90a", "sm_80", "sm_90a")]
    assert [kernel.ensure_cached() for kernel in kernels] == [True, True, False]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read_only", "full"])
def test_an_unwritable_directory_gives_results_and_one_warning(directory, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", refuse)  # permissions would not stop root
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        assert [add_to_ten(1), add_to_ten(2)] == [11, 12]
    (warning,) = (w for w in caught if w.category is RuntimeWarning)
    assert os.strerror(code) in str(warning.message)
    assert "FA_CACHE_DIR" in str(warning.message)
    assert {path.suffix for path in directory.iterdir()} == {".lock"}


def test_a_file_in_place_of_the_directory_is_left_alone(directory):
    directory.parent.write_text("mine")
    with pytest.warns(RuntimeWarning, match="cannot store kernels"):
        assert add_to_ten(1) == 11
    assert directory.parent.read_text() == "mine"


def test_the_directory_is_private(directory):
    add_to_ten(1)
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700


def test_a_directory_that_others_can_write_is_not_trusted(directory):
    add_to_ten(1)
    directory.chmod(0o777)
    restart()
    with pytest.warns(RuntimeWarning, match="another user can write"):
        assert add_to_ten(1) == 11
    assert len(adder.compiled) == 1


def test_default_directory(monkeypatch):
    monkeypatch.delenv("FA_CACHE_DIR")
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("XDG_CACHE_HOME", "/var/cache")
    assert store.cache_directory() == Path("/var/cache/fa/kernels")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert store.cache_directory() == Path("/home/someone/.cache/fa/kernels")


def run_script(module, *arguments, **environment):
    command = [sys.executable, "-m", f"{__package__}.{module}", *arguments]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | environment}
    return subprocess.check_output(command, text=True, timeout=300, **options).split()


@pytest.fixture(scope="module")
def cache_of_the_defaults(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("defaults"))
    assert run_script("adder", FA_CACHE_DIR=path) == ["15", "1"]
    return path


@pytest.mark.parametrize(
    ("settings", "compiles"),
    [
        ({"LINEINFO": "1"}, "1"),
        ({"ENABLE_ASSERTIONS": "1"}, "1"),
        ({"DEBUG": "1"}, "1"),
        ({"COMPILER_OPT": "warnings"}, "1"),
        ({"LINEINFO": "0", "NO_CACHE": "1", "ARCH": "sm_80"}, "0"),
    ],
    ids=str,
)
def test_a_setting_has_its_own_entry_if_it_changes_the_code(
    cache_of_the_defaults, settings, compiles
):
    variables = {f"CUTE_DSL_{name}": value for name, value in settings.items()}
    assert run_script("adder", FA_CACHE_DIR=cache_of_the_defaults, **variables) == ["15", compiles]


def test_a_hit_takes_no_lock(monkeypatch):
    add_to_ten(1)
    restart()
    monkeypatch.setattr(store.Entry, "locked", None)
    monkeypatch.setattr(cache, "_compiler_lock", None)
    assert not cache.Kernel(Adder(1), "sm_90a").ensure_cached()
    assert [add_to_ten(1), add_to_ten(1)] == [11, 11]


def test_a_lock_is_released_though_a_copy_of_its_file_is_open():
    entry = store.Entry("some")
    with entry.locked():
        (copy,) = (os.dup(file.fileno()) for file in store._lock_files)
    with os.fdopen(copy, "a"), entry.path.with_suffix(".lock").open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert not store._lock_files


@pytest.mark.parametrize("compile_", ["ends", "waits"])
def test_a_fork_during_a_compile_hangs_nobody(compile_):
    assert run_script("forker", compile_) == ["unlocked", "11", "12"]


def test_an_unknown_target_is_named(capsys):
    assert main(["precompile", "--arch", "sm_130", "--head-dim", "64"]) == 1
    error = capsys.readouterr().err
    assert "cannot compile for sm_130a" in error and "sm_90a" in error
