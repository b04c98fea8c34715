"""Looks at what the drafters propose during a call."""

from contextlib import contextmanager
from unittest.mock import patch

from judge_generate import Guards, Margin
from judge_generate.decoding.loop import Decoder

# A random head is rarely right, so this has its drafts accepted.
KEEP_ALL = dict(judge=Margin(1e9), judge_guards=Guards(min_probability=0, repeat_length=None))


@contextmanager
def recorded():
    """A list of each round's texts and draft."""
    rounds, ask = [], Decoder._ask_drafter

    def record(decoder, plan):
        rounds.append(([list(row.tokens) for row in decoder.rows], ask(decoder, plan)))
        return rounds[-1][1]

    with patch.object(Decoder, "_ask_drafter", record):
        yield rounds


def paths_of(draft, row):
    """The tokens that lead to each drafted node."""
    paths = [()]
    for token, parent in zip(draft.tokens[row].tolist(), draft.tree(row)[1:], strict=False):
        paths.append((*paths[parent], token))
    return paths[1:]
