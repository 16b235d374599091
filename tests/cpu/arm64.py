"""Runs the CPU kernels as they are built for arm64, in an emulated process that gets a copy of each call."""

import contextlib
import ctypes
import functools
import os
import struct
import subprocess
from pathlib import Path
from unittest import mock

from convops.cpu import build, launch


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _sized(data):
    return _numbers(len(data)) + data


def _call(host, path, entry, call, tensors):
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors if t is not None
    }
    message = [*map(_sized, (bytes(path), entry.encode(), call)), _numbers(len(storages))]
    message += [*(_sized(ctypes.string_at(*storage)) for storage in storages.items()), _numbers(len(tensors))]
    for tensor in tensors:
        start = tensor is not None and tensor.untyped_storage().data_ptr()
        message.append(
            _numbers(list(storages).index(start), tensor.data_ptr() - start) if start else _numbers(-1, 0)
        )
    host.stdin.write(b"".join(message))
    host.stdin.flush()
    assert host.stdout.read(1) == b"\0", "the kernel failed or crashed"
    for start, size in storages.items():
        ctypes.memmove(start, host.stdout.read(size), size)


@contextlib.contextmanager
def emulated(cross_compiler, qemu, folder):
    """Yields the sources that have been run."""
    program, kernel, sources = folder / "host", launch._bound, set()
    subprocess.run([*cross_compiler, Path(__file__).with_name("arm64_host.cpp"), "-o", program], check=True)

    @functools.cache
    def built(source, defines, instructions):
        path = folder / f"{built.cache_info().currsize}.so"
        build._compile(source, build.arguments(defines, instructions), path)
        return path

    def remote_kernel(source, entry, *args):
        """The real launch packs the `Call`, and hands it to a stand-in for the library."""
        function = mock.Mock(return_value=0)
        with mock.patch.object(build, "library", return_value={entry: function}) as library:
            local = kernel(source, entry, *args)

        def run(*tensors):
            local(*tensors)
            _call(host, built(*library.call_args.args), entry, function.call_args.args[0], tensors)
            sources.add(source)

        return run

    command = [qemu, "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu", program]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host,
        mock.patch.dict(os.environ, CXX=" ".join(cross_compiler)),
        mock.patch.object(build, "instruction_set", lambda: build.NEON),
        mock.patch.object(launch, "_bound", remote_kernel),
    ):
        yield sources
