"""Arguments and errors of the command."""

import argparse
import logging
from collections.abc import Sequence

from .generate import DEMO_DRAFT, DEMO_PROMPT, DEMO_TARGET, answer_and_time


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="judge-generate", description="Speculative decoding with a judge.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="answer a maths question with SmolLM2 and its bundled judge")
    demo.set_defaults(prompt=DEMO_PROMPT, model=DEMO_TARGET, assistant_model=DEMO_DRAFT, judge=None)

    generate = commands.add_parser("generate", help="the same for your own prompt and models")
    generate.add_argument("prompt")
    generate.add_argument(
        "--model", default=DEMO_TARGET, help="the target: a Hub id or a folder (default: %(default)s)"
    )
    generate.add_argument(
        "--assistant-model", "--draft", help=f"its draft (default for the default target: {DEMO_DRAFT})"
    )
    generate.add_argument("--judge", help="a Hub id or a folder (default: the bundled one, or else lossless)")

    for command in (demo, generate):
        command.add_argument("--judge-threshold", type=float, help="override the judge's own; 0 is lossless")
        command.add_argument("--max-new-tokens", type=positive_integer, default=256, help="(default: %(default)s)")
        command.add_argument("--no-compare", action="store_true", help="do not time plain and lossless decoding too")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    options = parser.parse_args(argv)
    if options.assistant_model is None:
        if options.model != DEMO_TARGET:
            parser.error("--model needs --assistant-model, a small model with the same tokenizer")
        options.assistant_model = DEMO_DRAFT
    logging.basicConfig(format="%(message)s")
    logging.getLogger("judge_generate").setLevel(logging.INFO)
    try:
        answer_and_time(options)
    except (ValueError, OSError) as error:
        parser.exit(1, f"judge-generate: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
