"""`python -m convops`: each command is a module with `main(argv) -> exit status`."""

from __future__ import annotations

import argparse
import importlib
import sys

_COMMANDS = {
    "demo": ("convops.tools.demo", "train a small network beside its torch.nn twin"),
    "check": ("convops.tools.check", "test every device of this machine"),
    "report": (
        "convops.tools.report.cli",
        "test and time one device at length, and write two files to send us",
    ),
    "bench": ("convops.tools.bench.cli", "time convolutions beside their peers"),
    "inspect": ("convops.tools.inspection.cli", "read the CUDA kernels' machine code, with no GPU"),
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m convops",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="commands:\n" + "\n".join(f"  {name:9}{job}" for name, (_, job) in _COMMANDS.items()),
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="command", help="each has its own --help")
    command = parser.parse_args(argv[:1]).command
    return int(importlib.import_module(_COMMANDS[command][0]).main(argv[1:]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
