"""`convert`: published pickles into our formats."""

import zipfile
from argparse import Namespace
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from ..acceptance.guards import control_tokens
from ..judge.config import check_threshold
from ..judge.identity import ModelIdentity
from ..judge.published import PublishedHead


def convert(options: Namespace) -> None:
    source, output = Path(options.source), Path(options.output)
    if not source.is_file():
        raise ValueError(f"There is no file {source}.")
    if output.is_file() or (output.is_dir() and any(output.iterdir())):
        raise ValueError(f"{output} exists. Choose another name.")
    if zipfile.is_zipfile(source) or output.suffix == ".parquet":
        _convert_labels(source, output, options)
    else:
        _convert_head(source, output, options)


def _convert_labels(source: Path, output: Path, options: Namespace) -> None:
    from ..mining.published import convert_labels  # only labels need the `train` extra

    if output.suffix != ".parquet":
        raise ValueError(f"{source} is a file of torch.save, as labels are. Give an output that ends in .parquet.")
    if options.model or options.assistant_model or options.judge_threshold is not None:
        raise ValueError("Models and a threshold are for converting a head. Leave them out for labels.")
    print(f"Wrote {convert_labels(source, output)} labels to {output}.")


def _convert_head(source: Path, output: Path, options: Namespace) -> None:
    head = PublishedHead.read(source)
    if options.judge_threshold is not None:
        head = head._replace(threshold=check_threshold(options.judge_threshold, "--judge-threshold"))
    if not options.model or not options.assistant_model:
        raise ValueError("A head does not say which models it is for. Give --model and --assistant-model.")
    strict_tokens = sorted(control_tokens(AutoTokenizer.from_pretrained(options.model)))
    names = options.model, options.assistant_model
    target, draft = (ModelIdentity.of(AutoModelForCausalLM.from_pretrained(name)) for name in names)
    head.judge(target, draft, strict_tokens).save_pretrained(output)
    print(f"Wrote {output}, with threshold {head.threshold:.3g}. Its cost in quality has not been measured.")
    if not head.threshold:
        print("That is lossless. Choose another with --judge-threshold; the card lists the file's own.")
