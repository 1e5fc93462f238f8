"""Entry point. Commands import JAX only when they run, so that --help is quick."""

import argparse
import gc
import io
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import ntrf_jax
from ntrf_jax.cli import audit, compare, curve, lemmas, options, reproduce, train
from ntrf_jax.cli.interrupts import interruptible
from ntrf_jax.cli.startup import keeping_programs, seldom_collecting

_COMMANDS = {
    "reproduce": reproduce,
    "train": train,
    "compare": compare,
    "lemmas": lemmas,
    "audit": audit,
    "curve": curve,
}
_EXPECTED = (ValueError, OSError, MemoryError, ArithmeticError, ImportError)
_INTERRUPTED = "interrupted. What was saved is intact; the same command goes on from there."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ntrf: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `ntrf` and its commands."""
    parser = _Parser(prog="ntrf", description=ntrf_jax.__doc__)
    parser.add_argument("--version", action="version", version=ntrf_jax.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every terminal has η and ±
    try:
        with interruptible(lambda: _report(_INTERRUPTED)), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _report(f"warning: {message}")
            _run(build_parser().parse_args(argv))
    except KeyboardInterrupt:
        _report(_INTERRUPTED)
        return 130
    except Exception as error:
        from jax.errors import JaxRuntimeError

        if not isinstance(error, (*_EXPECTED, JaxRuntimeError)):
            raise
        _report(f"error: {error}")
        return 1
    return 0


def script() -> NoReturn:
    """Run the command line, and exit."""
    status = main()
    gc.freeze()  # spares the interpreter a last walk over everything
    sys.exit(status)


@seldom_collecting()
@keeping_programs()
def _run(args: argparse.Namespace) -> None:
    """Run a command in its output folder."""
    command = _COMMANDS[args.command]
    if "json" in args and not options.settle_report(args):
        return command.run(args, None)
    from ntrf_jax.cli.results import result_folder
    from ntrf_jax.cli.terminal import say

    with result_folder(args, command.FILES) as folder:
        command.run(args, folder)
    if not getattr(args, "json", False):
        say(folder.summary())


def _report(message: str) -> None:
    print("ntrf:", *message.split(), file=sys.stderr, flush=True)
