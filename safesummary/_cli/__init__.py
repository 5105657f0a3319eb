"""The `safesummary` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from typing import Any, Sequence

from .. import __version__
from .._core import options, tags
from . import launch

ERROR = 2
INTERRUPTED = 130
_COMMON = ("watch", "bad_update", "stop_after")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    own, program = _split_run(argv) if argv[:1] == ["run"] else (argv, [])
    args = _parser().parse_args(own)
    try:
        options.current()
        if args.command == "run":
            return launch.run(program, _flag_environment(args))
        # TensorFlow's start-up notices would bury our few lines.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        if args.command == "bench":  # with oneDNN left as it is in training
            return _bench(args)
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
        if args.command == "demo":
            from . import demo

            return demo.run(args.logdir)
        from .. import _report

        return _report.run(args.logdir, as_json=args.json, everything=args.all)
    except BrokenPipeError:  # as with `| head`; Python would complain again when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ERROR
    except (ValueError, OSError, ImportError) as error:
        message = tags.printable(str(error))
        prefix = "" if message.startswith("safesummary:") else "safesummary: "
        print(prefix + message, file=sys.stderr)
        return ERROR


def _bench(args: argparse.Namespace) -> int:
    from .._bench import command

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up then too
    try:
        return command.run(args.target, as_json=args.json)
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, before)


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _is_switch(option: str) -> bool:
    return not options.RULES[option].placeholder


def _split_run(argv: list[str]) -> tuple[list[str], list[str]]:
    """Our arguments, and the program's: everything from the script or `-m` on."""
    takes_value = {_flag(option) for option in options.FLAGS if not _is_switch(option)}
    index = 1
    while index < len(argv) and (argv[index] == "-h" or argv[index].startswith("--")):
        if argv[index] == "--":
            return argv[:index], argv[index + 1 :]
        index += 2 if argv[index] in takes_value else 1
    return argv[:index], argv[index:]


def _flag_environment(args: argparse.Namespace) -> dict[str, str]:
    given = {name: getattr(args, name) for name in options.FLAGS if hasattr(args, name)}
    for name, text in given.items():
        options.parse(name, text, spelled=_flag(name))
    return {options.variable(name): text for name, text in given.items()}


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, *args, **kwargs):  # type: ignore[no-untyped-def]
        """Lets a subcommand reject a flag itself, so that its help lists the valid ones."""
        known, unknown = super().parse_known_args(*args, **kwargs)
        if unknown:
            self.print_help(sys.stderr)
            self.exit(ERROR, f"\n{self.prog}: error: unrecognized arguments: {' '.join(unknown)}\n")
        return known, unknown


def _add_option(group: Any, name: str) -> None:
    rule = options.RULES[name]
    default = rule.default
    if not _is_switch(name):
        described = rule.help if default is None else f"{rule.help} (default: {default})"
        group.add_argument(_flag(name), metavar=rule.placeholder, help=described)
        return
    # The flag that only restates a default of False is hidden. It overrides the environment.
    described = f"{rule.help} (the default)" if default else rule.help
    opposite = "do not" if default else argparse.SUPPRESS
    pair = group.add_mutually_exclusive_group()
    pair.add_argument(_flag(name), action="store_const", const="1", help=described)
    pair.add_argument(
        _flag("no_" + name), action="store_const", const="0", dest=name, help=opposite
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="safesummary",
        description="TensorFlow logging that never crashes training and never hides NaN.",
    )
    parser.add_argument("--version", action="version", version=f"safesummary {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run a Python program with TensorFlow's summaries made safe",
        usage="%(prog)s [options] script.py [args]\n       %(prog)s [options] -m module [args]",
        description="Runs `python script.py [args]` with TensorFlow's summaries made safe.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    common = run.add_argument_group("what most jobs want")
    others = run.add_argument_group("other options")
    for name in dict.fromkeys([*_COMMON, *options.FLAGS]):
        _add_option(common if name in _COMMON else others, name)
    others.add_argument("-h", "--help", action="help", help="show this message and exit")

    report = commands.add_parser(
        "report",
        help="say where a run's non-finite values began",
        description="Exits with 0 if the logs are clean, 1 if not, and 2 if they cannot be read.",
    )
    report.add_argument("logdir", metavar="LOGDIR", help="a directory tree or one event file")
    report.add_argument("--json", action="store_true", help="print the findings as JSON")
    report.add_argument("--all", action="store_true", help="print every run and tag in detail")

    bench = commands.add_parser(
        "bench",
        help="time what logging, watch and skip add to a training step",
        description="Times a training step with no logging, stock's, ours, watch and skip.",
    )
    bench.add_argument(
        "target",
        nargs="?",
        metavar="FILE:NAME",
        help="a function that returns a compiled Keras model and one batch, as `model, (x, y)`, "
        "or a function of no arguments that makes one step (default: built-in models)",
    )
    bench.add_argument("--json", action="store_true", help="print the results as JSON")

    demo = commands.add_parser("demo", help="train a model that diverges, with and without us")
    demo.add_argument("--logdir", metavar="DIR", help="where to log (default: a new directory)")
    return parser
