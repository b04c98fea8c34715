"""The package's messages, on a command's standard error."""

import logging


def show_logs() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("judge_generate").setLevel(logging.INFO)
