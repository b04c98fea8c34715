"""Keeps the cache of what one call's prompt shares with the next, such as a system prompt."""

from typing import NamedTuple

from torch import Tensor

from .runner import Runner, shared_length
from .torch_runner import TorchRunner

PREFIX_ATTRIBUTE = "judge_generate_prefix"
TOLERANCE = 1e-4  # relative; float32 rounds a pass of another width by less


class Prefix(NamedTuple):
    tokens: list[int]
    buffers: list[Tensor]  # each `[1, heads, tokens, size]`
    kind: object  # of the runner that they came from
    embedded: Tensor


class PrefixMemory:
    """It holds only what has come up twice, so a call leaves no large cache behind unless that is of use."""

    def __init__(self) -> None:
        self.last_prompt: list[int] = []
        self.prefix: Prefix | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PrefixMemory, ()  # a saved model must not carry a prompt

    def prefill(self, runner: Runner, slot: int, prompt: list[int]) -> None:
        """Make the empty `slot` hold `prompt`."""
        kind, prefix = (type(runner), getattr(runner, "taps", ())), self.prefix
        shared = shared_length(prefix.tokens, prompt) if prefix and prefix.kind == kind else 0
        if prefix and shared > runner.worth_a_pass:
            runner.load(slot, [each[:, :, : shared - 1] for each in prefix.buffers])
            runner.hold(slot, prompt, len(prompt))
            # An exported graph cannot change.
            if isinstance(runner, TorchRunner) and not _is_unchanged(runner, slot, prefix, shared):
                runner.truncate(slot, 0)
                self.prefix = None
        runner.hold(slot, prompt, len(prompt))

        # The same prompt again shows nothing about which part recurs.
        if prompt != self.last_prompt:
            tokens, self.last_prompt = prompt[: shared_length(self.last_prompt, prompt)], prompt
            if len(tokens) > runner.worth_a_pass and not (
                self.prefix and shared == len(self.prefix.tokens) == len(tokens)
            ):
                buffers = [each[slot : slot + 1, :, : len(tokens)].clone() for each in runner.buffers()]
                self.prefix = Prefix(tokens, buffers, kind, _embedded(runner, tokens))


def _embedded(runner: Runner, tokens: list[int]) -> Tensor:
    weight = runner.model.get_input_embeddings().weight
    return weight[[min(token, len(weight) - 1) for token in tokens]].sum(-1)


def _is_unchanged(runner: Runner, slot: int, prefix: Prefix, shared: int) -> bool:
    """The last shared token was read again. Another weight, adapter or hook shows in what it left in each layer."""
    pairs = (
        (new[slot, :, shared - 1], old[0, :, shared - 1])
        for new, old in zip(runner.buffers(), prefix.buffers, strict=True)
    )
    is_alike = all((new - old).norm() <= TOLERANCE * old.norm() for new, old in pairs)
    return is_alike and _embedded(runner, prefix.tokens).equal(prefix.embedded)
