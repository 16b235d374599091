"""Whatever is wrong with the compiler or the cache, the results are right."""

import multiprocessing
import os
import shlex
import shutil
import tempfile
from unittest import mock

import pytest
import torch

import convops
from convops.core import builds, settings
from convops.cpu import build
from convops.dispatch import selection
from convops.testing.compare import assert_matches_reference


def step():
    return convops.causal_conv1d_update, (torch.randn(2, 5), torch.randn(2, 5, 3), torch.randn(5, 4))


def route():
    """Checks a call, and says which family ran it and why not an earlier one."""
    op, args = step()
    with settings.changed(strict=False):
        assert_matches_reference(op, args)
        first = convops.explain(op, *args).steps[0]
    return first.family, dict(first.passed_over).get("vector")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch, restart):
    monkeypatch.setenv("CONVOPS_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CXX", raising=False)
    builds.pass_over.cache_clear()
    monkeypatch.setattr(selection, "_warned", set())
    monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, "-O0"))  # these tests compile often
    return tmp_path / "cache" / "cpu"


def script(folder, body):
    path = folder / "my compiler"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return shlex.quote(str(path))


def test_the_cache_is_private_and_needs_no_compiler_once_warm(cache, monkeypatch, restart):
    assert route() == ("vector", None)
    assert cache.stat().st_mode & 0o077 == 0 and len(list(cache.iterdir())) == 1
    restart()
    monkeypatch.setenv("PATH", "")
    assert route() == ("vector", None)


@pytest.mark.parametrize("changed", ["_sources_digest", "FLAGS", "instruction_set"])
def test_other_sources_flags_or_processors_miss_the_cache(monkeypatch, restart, changed):
    route()
    restart()
    others = {
        "_sources_digest": lambda: "0",
        "FLAGS": (),
        "instruction_set": lambda: build.InstructionSet(4, ("-m64",)),
    }
    monkeypatch.setattr(build, changed, others[changed])
    monkeypatch.setenv("PATH", "")
    with pytest.warns(RuntimeWarning, match=r"no C\+\+ compiler"):
        assert route()[0] == "composed"


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("PATH", "", "no C++ compiler was found"),
        ("CXX", "no-such-compiler", "no-such-compiler cannot be run"),
        ("CXX", "'unclosed", "CXX is not a valid command"),
        ("CXX", "false", "false failed: exit status 1"),
        ("CXX", "true", "true made no library that loads"),
    ],
)
def test_without_a_working_compiler_aten_takes_over_and_explain_says_why(
    cache, monkeypatch, variable, value, reason
):
    monkeypatch.setenv(variable, value)
    with pytest.warns(RuntimeWarning, match="falling back") as warned:
        family, why = route()
    assert family == "composed" and reason in why and len(warned) == 1
    assert not list(cache.iterdir())
    op, args = step()
    with convops.use_kernel("native"), pytest.raises(RuntimeError, match=r"C\+\+ compiler|CXX"):
        op(*args)


@pytest.mark.filterwarnings("ignore:convops is falling back")
def test_a_failing_compiler_is_quoted_and_not_asked_again_for_each_shape(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "CXX", script(tmp_path, f"echo >> '{tmp_path}/calls'; echo 'fatal error: out of cheese' >&2; exit 1")
    )
    with settings.changed(strict=False):
        for length in (5, 6, 7):
            x, w = torch.randn(1, 2, length), torch.randn(2, 1, 3)
            assert_matches_reference(convops.conv1d, (x, w), {"groups": 2}, gradients=False)
        assert len((tmp_path / "calls").read_text()) == 1
        assert "out of cheese" in convops.explain(convops.conv1d, x, w, groups=2)


def test_the_stub_of_a_mac_without_developer_tools_is_run_once(tmp_path, monkeypatch):
    note = "xcode-select: note: No developer tools were found, requesting install."
    script(tmp_path, f"echo >> '{tmp_path}/calls'; echo '{note}' >&2; echo 'Choose an option.' >&2; exit 1")
    for name in build.COMPILERS:
        (tmp_path / name).symlink_to(tmp_path / "my compiler")
    monkeypatch.setenv("PATH", str(tmp_path))
    x, w = torch.randn(1, 2, 60, 9), torch.randn(2, 1, 3, 3)
    with (
        settings.changed(strict=False),
        pytest.warns(RuntimeWarning, match="xcode-select --install") as warned,
    ):
        assert "No developer tools" in route()[1]
        assert_matches_reference(convops.conv2d, (x, w), {"groups": 2})
        assert_matches_reference(convops.causal_conv1d, (x[..., 0], w[:, 0, 0]))
    assert len((tmp_path / "calls").read_text()) == len(warned) == 1


def test_a_compiler_that_fails_on_one_source_is_given_the_others(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "CXX", script(tmp_path, 'case "$*" in *fused*) echo "$@" >&2; exit 1;; esac; exec c++ "$@"')
    )
    assert isinstance(build.library_or_reason("causal/update_fused.cpp", (), build.NEON), str)
    assert route() == ("vector", None)


@pytest.mark.filterwarnings("ignore:convops is falling back")
def test_a_compiler_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", script(tmp_path, "exec sleep 60"))
    monkeypatch.setattr(build, "TIMEOUT", 0.1)
    assert "did not finish" in route()[1]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:4096] + bytes(len(data) - 4096)],
    ids=["cut", "zeroed"],
)
def test_a_damaged_file_is_built_again(cache, tmp_path, monkeypatch, restart, damage):
    route()
    (built,) = cache.iterdir()
    moved = (
        shutil.copytree(cache, tmp_path / "moved" / "cpu") / built.name
    )  # the first is mapped into this process
    moved.write_bytes(damage(built.read_bytes()))
    monkeypatch.setenv("CONVOPS_CACHE_DIR", str(tmp_path / "moved"))
    restart()
    assert route() == ("vector", None)
    assert [path.stat().st_size for path in moved.parent.iterdir()] == [built.stat().st_size]
    assert damage(built.read_bytes()) not in [path.read_bytes() for path in moved.parent.iterdir()]


@pytest.fixture
def unwritable_home(tmp_path, monkeypatch):
    """A file, since permissions do not stop root."""
    (tmp_path / "home").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CONVOPS_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    return tmp_path / "temporary"


def test_an_unwritable_home_builds_in_a_temporary_folder_and_leaves_nothing(unwritable_home):
    unwritable_home.mkdir()
    with pytest.warns(RuntimeWarning, match="cannot use its cache.*home"):
        assert route() == ("vector", None)
    assert not list(unwritable_home.iterdir())


@pytest.mark.filterwarnings("ignore:convops cannot use its cache")
def test_with_nowhere_to_write_aten_takes_over(unwritable_home):
    with pytest.warns(RuntimeWarning, match="neither the cache nor a temporary folder"):
        assert route()[0] == "composed"


def test_a_cache_that_others_can_write_is_passed_over_with_a_warning(cache):
    cache.mkdir(parents=True)
    cache.chmod(0o777)
    with pytest.warns(RuntimeWarning, match=f"others can write to {cache}") as warned:
        assert route() == ("vector", None)
        assert builds.folder("cpu") is None
    assert len(warned) == 1 and not list(cache.iterdir())


def test_a_cache_of_another_user_is_passed_over_with_a_warning(cache, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: cache.stat().st_uid + 1)
    with pytest.warns(RuntimeWarning, match=f"{cache} belongs to another user"):
        assert builds.folder("cpu") is None


def test_a_read_only_cache_is_passed_over_with_a_warning(cache, monkeypatch):
    monkeypatch.setattr(builds, "publish", mock.Mock(side_effect=PermissionError(13, "Permission denied")))
    with pytest.warns(RuntimeWarning, match=f"{cache} cannot hold a kernel .Permission denied"):
        assert route() == ("vector", None)


@pytest.mark.parametrize(("seconds", "messages"), [(0.25, 1), (60, 0)])
def test_short_waits_for_the_compiler_add_up_to_one_message(tmp_path, monkeypatch, caplog, seconds, messages):
    monkeypatch.setenv("CXX", script(tmp_path, 'sleep 0.1; echo "$@" >&2; exit 1'))
    monkeypatch.setattr(build, "NOTICE", build.WaitNotice(seconds))
    for variant in range(5):
        build.library_or_reason("causal/update_packed.cpp", (("VARIANT", variant),), build.NEON)
    assert sum("compiling its CPU kernels" in message for message in caplog.messages) == messages


def test_a_processor_without_vectors_uses_aten(monkeypatch):
    monkeypatch.setattr(build, "instruction_set", lambda: None)
    family, why = route()
    assert family == "composed" and "AVX2" in why


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_start_at_once(cache):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)

    def work():
        torch.set_num_threads(1)
        start.wait()
        os._exit(route() != ("vector", None))

    processes = [context.Process(target=work) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert {path.suffix for path in cache.iterdir()} == {".so"}
