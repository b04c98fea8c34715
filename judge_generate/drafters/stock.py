"""transformers' candidate generators that read the target's states. They take one row, so each slot has its own."""

import copy
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from .. import compat
from ..acceptance.draft import Draft
from ..compat import CausalLM
from ..runtime.costs import PassCosts
from ..runtime.runner import fit_vocabulary
from ..runtime.support import count_weights
from ..runtime.torch_runner import TorchRunner
from ..runtime.twins import shallow_copy
from .base import Drafter, Order
from .heads import Borrowed, seconds_for_weights

# They draft greedily and see no processor, since the loop does the sampling and sets the length.
GREEDY = GenerationConfig(do_sample=False, max_length=2**31)

_mtp_generators: WeakKeyDictionary[nn.Module, tuple[Any, Any]] = WeakKeyDictionary()


class StockDrafter(Drafter):
    """`make` gives a generator that has read nothing. It drafts `depth` tokens at once, with `network`."""

    shortest_text = 1
    sees_whole_cache = False

    def __init__(
        self, make: Callable[[TorchRunner], Any], network: nn.Module, taps: Sequence[int], depth: int, slots: int
    ) -> None:
        super().__init__(slots)
        self.make, self.weights, self.taps, self.max_depth = make, count_weights(network), taps, depth
        self.generators: list[tuple[Any, int] | None] = [None] * slots  # each with the length of its last text

    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        return (steps > 0) * rows * seconds_for_weights(self.weights, self.target, 1, verify)

    def truncate(self, slot: int, length: int) -> None:
        if (held := self.generators[slot]) and length < held[1]:
            self.generators[slot] = None

    def swap(self, first: int, second: int) -> None:
        super().swap(first, second)
        self.generators[first], self.generators[second] = self.generators[second], self.generators[first]

    @torch.no_grad()
    def propose(self, order: Order) -> Draft:
        found = [self._draft_row(*each) for each in zip(order.slots, order.sequences, order.depths, strict=True)]
        logits = pad_sequence(found, batch_first=True)
        return Draft(logits.argmax(-1), [len(each) for each in found], logits)

    def _draft_row(self, slot: int, tokens: list[int], depth: int) -> Tensor:
        """The logits of each drafted token."""
        target, start = self.target, self.starts[slot]
        if not depth or len(tokens) - start <= self.shortest_text:
            return torch.empty(0, target.vocab_size, device=target.device)
        self.truncate(slot, len(tokens) - 1)
        generator, read = self.generators[slot] or (self.make(target), start + 1)
        self.generators[slot] = generator, len(tokens)
        tapped = target.tapped[slot, None, read - 1 : len(tokens) - 1]
        states = dict(zip(self.taps, tapped.chunk(len(self.taps), -1), strict=True))
        layers = compat.text_config(target.model).num_hidden_layers
        outputs = SimpleNamespace(hidden_states=[*map(states.get, range(layers + 1))])
        self._prepare(generator, outputs, slot, len(tokens) - 1, depth)
        text = tokens if self.sees_whole_cache else tokens[start:]
        _, logits = generator.get_candidates(
            torch.tensor([text], device=target.device),
            model_kwargs={
                "position_ids": torch.arange(len(text), device=target.device)[None],
                "attention_mask": None,
            },
            model_outputs=outputs,
            is_first_iteration=False,
            n_last_matches=len(tokens) - read - 1,
        )
        return fit_vocabulary(logits[0, :depth].float(), target.vocab_size)

    def _prepare(self, generator: Any, outputs: SimpleNamespace, slot: int, cached: int, depth: int) -> None:
        """Whatever else the generator needs for this round."""


class GemmaAssistantDrafter(StockDrafter):
    """Gemma 4's multi-token predictor has no cache. It attends to the target's, a step for each token."""

    sees_whole_cache = True

    def __init__(self, model: CausalLM, assistant_model: Any, slots: int) -> None:
        def make(target: TorchRunner) -> Any:
            return compat.SharedCacheCandidateGenerator(assistant_model, model.get_input_embeddings(), GREEDY)

        super().__init__(make, assistant_model, [compat.text_config(model).num_hidden_layers], sys.maxsize, slots)
        self.shared_layers = compat.layers_with_shared_cache(model)

    def seconds(self, rows: int, steps: np.ndarray, verify: PassCosts) -> np.ndarray:
        return steps * super().seconds(rows, steps, verify)

    def _prepare(self, generator: Any, outputs: SimpleNamespace, slot: int, cached: int, depth: int) -> None:
        generator.num_assistant_tokens = depth
        outputs.shared_kv_states = {
            kind: [each[slot, None, :, :cached] for each in self.target.cache.slot_layers[index].buffers]
            for kind, index in self.shared_layers.items()
        }


def mtp_drafter(model: CausalLM, slots: int) -> StockDrafter:
    unused = mtp_generator(model)
    taps = [compat.text_config(model).num_hidden_layers]

    def make(target: TorchRunner) -> Any:
        return copy.deepcopy(unused, {id(unused.mtp_model): unused.mtp_model})

    drafter = StockDrafter(make, unused.mtp_model.layers, taps, unused.num_drafting_tokens, slots)
    drafter.shortest_text = drafter.max_depth  # it goes back over as many tokens as it drafts
    return drafter


def mtp_generator(model: CausalLM) -> Any:
    """Its layers are read from the target's checkpoint, once."""
    if not getattr(compat.text_config(model), "num_mtp_layers", None):
        raise ValueError(f"`use_mtp` needs multi-token-prediction layers, and {type(model).__name__} has none.")
    state = model.device, model.dtype, model.get_output_embeddings()
    if model not in _mtp_generators or _mtp_generators[model][0] != state:
        generator = compat.MTPCandidateGenerator(model, GREEDY, {})
        if set(generator.model_kwargs_overrides) != {"output_hidden_states"}:
            raise ValueError(
                "`use_mtp` is not supported with `judge=` for hyper-connected layers. Use another drafter."
            )
        generator.mtp_model.to(model.dtype)  # `optimize` may have changed it since the checkpoint
        _mtp_generators[model] = state, generator
    return _mtp_generators[model][1]


def dflash_drafter(assistant_model: Any, slots: int) -> StockDrafter:
    def make(target: TorchRunner) -> Any:
        model = target.model
        # DFlash reads the embedding without its norm. The stock generator would switch that off in the target itself.
        embed = shallow_copy(model.get_input_embeddings())
        score: Any = Borrowed(model.get_output_embeddings(), target)
        return compat.DFlashTokenCandidateGenerator(assistant_model, embed, score, GREEDY)

    config = assistant_model.config
    taps = [index + 1 for index in config.target_layer_ids]
    return StockDrafter(make, assistant_model, taps, config.block_size - 1, slots)
