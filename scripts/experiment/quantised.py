"""Whether a judge that was fitted on the 16-bit target holds on quantised ones, which read the same labels again."""

from itertools import islice

import numpy as np
import torch
from torchao.quantization import Int8WeightOnlyConfig
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from judge_generate import Judge, JudgeCandidateGenerator
from judge_generate.cli.demo import DEMO_TARGET
from judge_generate.decoding.loop import Decoder
from judge_generate.mining.mismatches import read_mismatches
from judge_generate.mining.store import LabelStore

from . import judges
from .label_figures import Sample, compare, out_of_fold

PROMPTS = 20
QUANTISATIONS = {
    "torchao int8": lambda: TorchAoConfig(Int8WeightOnlyConfig()),
    "bitsandbytes nf4": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
}


@torch.no_grad()
def read_again(model, draft, trainer, sample):
    """`sample` holds the labels of the trainer's first prompts."""
    searches = LabelStore(trainer.output_dir / "labels").searches(len(trainer.train_examples))
    found = []
    for search in tqdm(islice((each for each in searches if each.labels), PROMPTS), total=PROMPTS, unit="prompt"):
        prompt = trainer.train_examples[search.prompt_id].prompt
        swaps = {len(prompt) + label.position: label.draft_token for label in search.labels}
        runners = Decoder(model, JudgeCandidateGenerator(draft), ()).runners
        found.append(read_mismatches(runners, 0, prompt + search.response, swaps).features)
    features = {name: torch.cat([each[name] for each in found]).float().numpy() for name in sample.features}
    return Sample(features, sample.harm, sample.prompts)


def measure(bench):
    (original, draft, _), trainer = bench.models(), judges.maths_trainer(bench)
    maths, judge = Sample.of(trainer), Judge.for_model(original, "gsm8k")
    samples = {"16 bits": (test := maths[np.isin(maths.prompts, list(dict.fromkeys(maths.prompts))[:PROMPTS])])}
    for name, quantisation in QUANTISATIONS.items():
        options = {"quantization_config": quantisation(), "dtype": original.dtype, "device_map": original.device}
        model = AutoModelForCausalLM.from_pretrained(DEMO_TARGET, **options)
        judge.check_models(model, draft)
        samples[name] = read_again(model, draft, trainer, test)

    # The bundled judge was fitted on these labels, so it shows only how many decisions move.
    kept = {name: judge(torch.tensor(each.matrix(judges.FEATURES))) < judge.threshold for name, each in samples.items()}
    decisions = {
        name: {"kept": int(each.sum()), "changed": int((each != kept["16 bits"]).sum())} for name, each in kept.items()
    }
    held_out = compare(test, {name: out_of_fold(each, maths) for name, each in samples.items()})
    bench.save("quantised", held_out | {"the bundled judge": decisions})
