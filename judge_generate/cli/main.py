"""Arguments and errors of the command."""

import argparse
import pkgutil
from collections.abc import Sequence
from typing import Any

from ..feature_names import FEATURES
from ..tasks import BUILT_IN
from ..training.arguments import JudgeTrainingArguments
from .demo import DEMO_DRAFT, DEMO_PROMPT, DEMO_TARGET
from .logs import show_logs

# Named, so that each imports only what it needs.
COMMANDS = {
    "demo": "generate:answer_and_time",
    "generate": "generate:answer_and_time",
    "serve": "serve:serve",
    "mine": "train:mine",
    "train": "train:train",
    "check": "check:check",
    "calibrate": "measure:calibrate",
    "evaluate": "measure:evaluate",
    "push": "train:push",
    "convert": "convert:convert",
}
DEVICE_MAP_HELP = "for a target that needs several GPUs or offloading, such as auto"
DATA_HELP = "Hub datasets, or .jsonl, .json, .csv, .tsv, .parquet or .txt files"


def whole_number(text: str) -> int:
    return 0 if text == "0" else positive_integer(text)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="judge-generate", description="Speculative decoding with a judge.")
    commands = parser.add_subparsers(dest="command", required=True)
    _add_decoding(commands)
    _add_check(commands.add_parser("check", help="predict in a minute or two what a pair of models can gain"))
    _add_training(commands.add_parser("mine", help="mine labels from your prompts; it resumes"), fits=False)
    _add_training(commands.add_parser("train", help="mine, or take given labels, and fit a judge"), fits=True)
    _add_measuring(commands)

    push = commands.add_parser("push", help="upload a judge or labels to the Hub")
    push.add_argument("source", help="a judge's folder, an --output-dir, or labels in a file or a Hub dataset")
    push.add_argument("repo_id", help="such as org/name")
    push.add_argument("--labels", action="store_true", help="of an --output-dir, push the labels and not the judge")
    push.add_argument("--private", action="store_const", const=True, help="the default for labels, which hold prompts")
    push.add_argument("--public", action="store_const", const=False, dest="private")
    push.add_argument("--target-id", help="for the card, the Hub id of a target that was loaded from a folder")
    push.add_argument("--draft-id", help="the same for the draft")

    convert = commands.add_parser("convert", help="turn a published pickled head or labels into our formats")
    convert.add_argument("source", help="nothing in it is run")
    convert.add_argument("output", help="a folder for a head, or a .parquet file for labels")
    convert.add_argument("--model", help="a head's target")
    convert.add_argument("--assistant-model", "--draft", help="its draft")
    convert.add_argument("--judge-threshold", type=float, help="(default: the file's one for recall, or else 0)")
    return parser


def _add_models(command: argparse.ArgumentParser) -> None:
    command.add_argument("--model", default=DEMO_TARGET, help="the target: a Hub id or a folder (default: %(default)s)")
    command.add_argument(
        "--assistant-model", "--draft", help=f"its draft (default for the default target: {DEMO_DRAFT})"
    )
    command.add_argument(
        "--draft-kind", choices=["eagle", "medusa", "dflash"], help="if the draft is no language model"
    )
    command.add_argument("--prompt-lookup-num-tokens", type=positive_integer, help="copy so many from the text")
    command.add_argument("--assistant-early-exit", type=positive_integer, help="draft with so many of its own layers")
    command.add_argument("--use-mtp", action="store_true", help="draft with its multi-token-prediction layers")
    command.add_argument("--device-map", help=DEVICE_MAP_HELP)


def _add_decoding(commands: Any) -> None:
    demo = commands.add_parser("demo", help="answer a maths question with SmolLM2 and its bundled judge")
    demo.set_defaults(prompt=DEMO_PROMPT, model=DEMO_TARGET, assistant_model=DEMO_DRAFT, judge=None)
    demo.set_defaults(draft_kind=None, device_map=None)

    generate = commands.add_parser("generate", help="the same for your own prompt and models")
    generate.add_argument("prompt")

    serve = commands.add_parser("serve", help="start transformers' OpenAI-compatible server, with a judge")
    serve.add_argument("--host", default="127.0.0.1", help="it has no authentication (default: %(default)s)")
    serve.add_argument("--port", type=positive_integer, default=8000, help="(default: %(default)s)")
    serve.add_argument("--num-assistant-tokens", type=positive_integer, help="fix the window")

    for command in (generate, serve):
        _add_models(command)
        command.add_argument("--judge", help="a Hub id or a folder (default: the bundled one, or else lossless)")
    for command in (demo, generate, serve):
        command.add_argument("--judge-threshold", type=float, help="override the judge's own; 0 is lossless")
    for command in (demo, generate):
        command.add_argument("--max-new-tokens", type=positive_integer, default=256, help="(default: %(default)s)")
        command.add_argument("--trace", action="store_true", help="then show each mismatch, with the judge's risk")
        command.add_argument("--shadow", action="store_true", help="decode losslessly, and trace what it would keep")
        command.add_argument("--no-compare", action="store_true", help="do not time plain and lossless decoding too")


def _add_sources(command: argparse.ArgumentParser) -> None:
    each = "; once, or once for each dataset"
    command.add_argument("--task", action="append", help=f"{', '.join(BUILT_IN)}, or module:function{each}")
    command.add_argument("--subset", action="append", help=f"a Hub dataset's configuration{each}")
    command.add_argument("--split", action="append", help=f"a Hub dataset's split{each} (default: train)")
    command.add_argument("--prompt-column", help="(default: the task's own, prompt or messages)")
    command.add_argument("--encoding", help="of text files (default: UTF-8, or what a byte-order mark says)")
    command.add_argument("--max-rows", type=positive_integer, help="of each dataset")


def _add_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", nargs="+", help=DATA_HELP)
    command.add_argument("--output-dir", "-o", required=True, help="holds the run, which resumes from there")
    _add_models(command)
    _add_sources(command)
    command.add_argument(
        "--allow-unsandboxed-code", action="store_true", help="without a sandbox, run generated code with your rights"
    )


def _add_check(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="TARGET", help="a Hub id or a folder")
    command.add_argument("assistant_model", metavar="DRAFT")
    command.add_argument("--device-map", help=DEVICE_MAP_HELP)
    command.set_defaults(draft_kind=None)
    command.add_argument("--data", nargs="+", help=f"{DATA_HELP} (default: mixed prompts of ours)")
    _add_sources(command)
    command.add_argument("--prompts", type=positive_integer, default=8, help="to sample (default: %(default)s)")
    command.add_argument("--max-new-tokens", type=positive_integer, default=192, help="(default: %(default)s)")


def _add_measuring(commands: Any) -> None:
    calibrate = commands.add_parser("calibrate", help="find the loosest threshold that is shown to meet a budget")
    evaluate = commands.add_parser("evaluate", help="report the quality and speed of judges and free rules")
    for command in (calibrate, evaluate):
        _add_run(command)
        command.add_argument("--thresholds", nargs="+", type=float, help="the ones to try")
        command.add_argument("--name", help="what cards and reports call the rows (default: their source)")
        command.add_argument("--num-assistant-tokens", type=positive_integer, help="the window, if you will fix it")
        for name in ("max_new_tokens", "batch_size"):
            default = getattr(JudgeTrainingArguments, name)
            option = f"--{name.replace('_', '-')}"
            command.add_argument(option, type=positive_integer, default=default, help="(default: %(default)s)")
    own = "(default: the judge in --output-dir)"
    calibrate.add_argument("--judge", help=f"a folder, a Hub id, or topk, margin or divergence {own}")
    calibrate.add_argument("--max-quality-drop", type=float, default=0.02, help="(default: %(default)s, or 2 points)")
    evaluate.add_argument(
        "--judge", action="append", help=f"a folder, a Hub id or a rule, as in margin:1; repeat it {own}"
    )
    evaluate.add_argument(
        "--no-free-rules", action="store_true", help="leave out the three that run unless you name any"
    )
    evaluate.add_argument("--timed-prompts", type=whole_number, default=10, help="(default: %(default)s)")


def _add_training(command: argparse.ArgumentParser, fits: bool) -> None:
    _add_run(command)
    command.add_argument(
        "--method",
        choices=("selfjudge", "autojudge", "given"),
        help="(default: given for labels or spans, autojudge if every task has right answers, else selfjudge)",
    )
    numbers = {
        "max_new_tokens": (int, "the longest response"),
        "batch_size": (int, "prompts decoded side by side; raise it on a GPU"),
        "skip_longer_than": (int, "mine only responses of at most this many tokens"),
        "suffix_length": (int, "later tokens that a SelfJudge score reads"),
        "threshold_prompts": (int, "prompts on which AutoJudge sets SelfJudge's score threshold, given a task"),
        "unimportant_share": (float, "without those, the share of scores that count as unimportant"),
        "score_threshold": (float, "or else the score above which they do"),
    }
    if fits:
        numbers |= {"recall": (float, "sets the judge's first threshold"), "seed": (int, "decides the folds")}
        command.add_argument("--features", nargs="+", choices=FEATURES, help="(default: by cross-validation)")
    for name, (kind, meaning) in numbers.items():
        default = getattr(JudgeTrainingArguments, name)
        text = meaning if default is None else f"{meaning} (default: {default})"
        command.add_argument(f"--{name.replace('_', '-')}", type=kind, help=text)
    command.add_argument("--skip-wrong-answers", action="store_true", help="mine only what the target gets right")


def parse_options(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    options = parser.parse_args(argv)
    if options.command != "convert" and getattr(options, "assistant_model", "") is None:
        if options.draft_kind:
            parser.error("--draft-kind needs --assistant-model")
        if not (options.prompt_lookup_num_tokens or options.assistant_early_exit or options.use_mtp):
            if options.model != DEMO_TARGET:
                parser.error("--model needs --assistant-model, a small model with the same tokenizer")
            options.assistant_model = DEMO_DRAFT
    return options


def main(argv: Sequence[str] | None = None) -> None:
    options, parser = parse_options(argv), argparse.ArgumentParser()
    show_logs()
    try:
        pkgutil.resolve_name(f"{__package__}.{COMMANDS[options.command]}")(options)
    except ModuleNotFoundError as error:
        parser.exit(1, f"judge-generate: this needs {error.name}. Install judge_generate with its `train` extra.\n")
    except (ValueError, OSError) as error:
        parser.exit(1, f"judge-generate: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130)
