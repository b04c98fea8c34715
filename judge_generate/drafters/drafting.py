"""`Drafting`: the choice of a drafter, as `generate`'s arguments make it."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from torch import nn

from .. import compat
from ..compat import CausalLM
from ..feature_names import DRAFT_FEATURES, DRAFT_SIGNALS, TRAIN_TARGET_ONLY
from ..judge.identity import ModelIdentity
from ..runtime.optimize import arithmetic
from ..runtime.support import takes_trees
from .base import Drafter
from .budget import Tree
from .early_exit import first_layers
from .heads import Head
from .lookup import MATCH_ALONE, MATCH_BESIDE_A_DRAFT, LookupDrafter, LookupFirst
from .model import JudgeCandidateGenerator
from .pairs import check_pair, own_tokenizer
from .stock import GemmaAssistantDrafter, dflash_drafter, mtp_drafter, mtp_generator

STOCK_ARGUMENTS = (
    "prompt_lookup_num_tokens",
    "max_matching_ngram_size",
    "assistant_early_exit",
    "use_mtp",
    "speculation_type",
)


@dataclass(frozen=True, eq=False)
class Drafting:
    """Stands wherever an `assistant_model` does. All but `tree` mean what they do in `generate`.

    Args:
        assistant_model: A causal LM, an `EagleHead`, a `MedusaHead`, a DFlash model or a Gemma 4 assistant.
        tree: Fixes each round's tree. Otherwise the loop chooses a shape that pays.
    """

    assistant_model: Any = None
    _: KW_ONLY
    prompt_lookup_num_tokens: int | None = None
    max_matching_ngram_size: int | None = None
    assistant_early_exit: int | None = None
    use_mtp: bool | None = None
    speculation_type: str | None = None
    tree: Tree | None = None

    def __post_init__(self) -> None:
        for name in ("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"):
            if (value := getattr(self, name)) is not None and (type(value) is not int or value < 1):
                raise ValueError(f"`{name}` must be a positive integer, got {value!r}.")
        if self.max_matching_ngram_size and not self.prompt_lookup_num_tokens:
            raise ValueError("`max_matching_ngram_size` is for look-up. Pass `prompt_lookup_num_tokens` too.")
        if self.speculation_type not in (None, "dflash"):
            raise ValueError(f'`speculation_type` must be "dflash" or None, got {self.speculation_type!r}.')
        if self.speculation_type and not hasattr(getattr(self.assistant_model, "config", None), "target_layer_ids"):
            raise ValueError('`speculation_type="dflash"` needs a DFlash model as the `assistant_model`.')
        given = [name for name in ("assistant_model", "assistant_early_exit", "use_mtp") if name in self._given]
        if len(given) > 1:
            raise ValueError(f"`{given[0]}` and `{given[1]}` each name a drafter. Leave one out.")
        if not given and not self.prompt_lookup_num_tokens:
            raise ValueError(
                "A judge needs a draft to judge. Pass `assistant_model=`, a loaded small model with the target's "
                "tokenizer or a head; or `prompt_lookup_num_tokens`, `assistant_early_exit` or `use_mtp`."
            )
        if self.tree is not None and not isinstance(self.tree, Tree):
            raise ValueError(f"`tree` must be a `judge_generate.Tree`, got {self.tree!r:.80}.")
        if self.tree and self.kind not in ("model", "head"):
            raise ValueError(f"{self.name} drafts only chains. Leave `tree` out.")

    @classmethod
    def of(cls, assistant_model: Any) -> "Drafting":
        return assistant_model if isinstance(assistant_model, cls) else cls(assistant_model)

    @property
    def kind(self) -> str:
        if self.use_mtp:
            return "mtp"
        if self.assistant_model is None and not self.assistant_early_exit:
            return "lookup"
        if compat.is_gemma_assistant(self.assistant_model):
            return "gemma_assistant"
        return self.speculation_type or ("head" if isinstance(self.assistant_model, Head) else "model")

    @property
    def name(self) -> str:
        names = {"mtp": "Multi-token prediction", "lookup": "Prompt look-up", "dflash": "DFlash"}
        return names.get(self.kind) or type(self.assistant_model).__name__

    @property
    def options(self) -> dict[str, Any]:
        """Everything that was given besides the model, as JSON holds it."""
        found = {name: value for name, value in self._given.items() if name != "assistant_model"}
        return found | ({"tree": vars(self.tree)} if self.tree else {})

    @property
    def _given(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value is not None and value is not False}

    @property
    def gives(self) -> frozenset[str]:
        """The draft's features that a judge may read."""
        if self.kind == "model":
            return DRAFT_FEATURES
        return frozenset(() if self.kind == "lookup" else DRAFT_SIGNALS)

    def eval(self) -> "Drafting":
        if isinstance(self.assistant_model, nn.Module):
            self.assistant_model.eval()
        return self

    def language_model(self, model: CausalLM) -> CausalLM | None:
        """The causal LM that drafts, if one does."""
        if self.assistant_early_exit:
            return first_layers(model, self.assistant_early_exit)
        return self.assistant_model if self.kind == "model" else None

    def identity(self, model: CausalLM) -> ModelIdentity:
        if self.kind == "head":
            return self.assistant_model.identity
        if (draft := self.language_model(model)) is not None:
            return ModelIdentity.of(draft)
        return ModelIdentity(getattr(self.assistant_model, "name_or_path", self.name), self.kind, 0, 0, 0, [])

    @property
    def arithmetic(self) -> str:
        """What changes its drafts though `identity` stays the same."""
        own = arithmetic(self.assistant_model) if hasattr(self.assistant_model, "config") else ""
        return own + (repr(self.options) if self.options else "")

    def check(self, model: CausalLM, tokenizer: Any = None, assistant_tokenizer: Any = None) -> None:
        draft = self.language_model(model)
        if self.kind == "head":
            self.assistant_model.check_target(model)
        elif self.kind == "mtp":
            mtp_generator(model)
        elif self.kind == "dflash":
            _check_dflash(model, self.assistant_model.config)
        elif self.kind == "gemma_assistant":
            _check_gemma_assistant(model, self.assistant_model.config)
        elif draft is not None:
            check_pair(model, draft, tokenizer, assistant_tokenizer)
        for each in (model, draft) if self.tree else ():
            if each is not None and not takes_trees(each):
                raise ValueError(f"{type(each).__name__} cannot read a token tree. Leave `tree` out.")

    def check_saved(self, model: CausalLM, tokenizer: Any) -> None:
        """`check`, with the tokenizer that was saved with a draft model."""
        name = getattr(self.assistant_model, "name_or_path", "") if self.kind == "model" else ""
        self.check(model, tokenizer, own_tokenizer(name))

    def check_reads(self, features: Collection[str]) -> None:
        """Whether this drafter gives what a judge or a rule reads."""
        if missing := sorted(DRAFT_FEATURES.intersection(features) - self.gives):
            raise ValueError(
                f"This judge reads the draft's {' and '.join(missing)}. {self.name} gives none. {TRAIN_TARGET_ONLY}, "
                "or use a rule such as Margin(1)."
            )

    def drafter(self, model: CausalLM, slots: int, window: int | None = None) -> Drafter:
        """`window` is the `num_assistant_tokens` that it will be run with."""
        drafter = self._own_drafter(model, slots)
        drafter.tree = self.tree
        if window and (self.tree or drafter.window not in (None, window)):
            other = "tree" if self.tree else "prompt_lookup_num_tokens"
            raise ValueError(f"`num_assistant_tokens` and `{other}` each fix the window. Leave one out.")
        if window and window > drafter.max_depth:
            raise ValueError(
                f"This {self.name} drafts at most {drafter.max_depth} tokens. Lower `num_assistant_tokens`."
            )
        if self.prompt_lookup_num_tokens and self.kind != "lookup":
            match = self.max_matching_ngram_size or MATCH_BESIDE_A_DRAFT
            return LookupFirst(drafter, self.prompt_lookup_num_tokens, match)
        return drafter

    def _own_drafter(self, model: CausalLM, slots: int) -> Drafter:
        if self.kind == "head":
            return self.assistant_model.drafter(model, slots)
        if self.kind == "mtp":
            return mtp_drafter(model, slots)
        if self.kind == "dflash":
            return dflash_drafter(self.assistant_model, slots)
        if self.kind == "gemma_assistant":
            return GemmaAssistantDrafter(model, self.assistant_model, slots)
        if self.kind == "lookup":
            return LookupDrafter(slots, self.prompt_lookup_num_tokens or 0, self.max_matching_ngram_size or MATCH_ALONE)
        # An exported draft reads no trees.
        return JudgeCandidateGenerator(self.language_model(model), slots, exact=bool(self.tree))


def _check_dflash(model: CausalLM, config: Any) -> None:
    target = compat.text_config(model)
    if config.hidden_size != target.hidden_size or max(config.target_layer_ids) >= target.num_hidden_layers:
        raise ValueError("This DFlash model was made for a target of another size. Use the one made for your model.")


def _check_gemma_assistant(model: CausalLM, config: Any) -> None:
    has_same_size = config.backbone_hidden_size == compat.text_config(model).hidden_size
    if not (has_same_size and len(compat.layers_with_shared_cache(model)) == 2):
        raise ValueError("This assistant reads the cache of another Gemma target. Use the one made for your model.")
