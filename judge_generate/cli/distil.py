"""`distil`: a draft that agrees with its target more often, which is a lossless gain."""

import gc
from argparse import Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from ..distillation.responses import respond
from ..distillation.teaching import Lessons, draft_loss, teach
from ..judge.identity import ModelIdentity
from ..mining.inputs import check_examples, check_fit
from ..mining.processes import processes
from ..mining.run_folder import exclusive
from ..tasks import resolve_task
from ..tasks.examples import Examples, digest_of
from .models import default_device, load_model, load_pair, read_pair
from .sources import read_sources


def distil(options: Namespace) -> None:
    folder = Path(options.output_dir)
    if processes().count > 1:
        raise ValueError("`distil` runs in one process. For a target that needs several GPUs, give --device-map auto.")
    if not 0 < options.learning_rate < 1:
        raise ValueError(f"--learning-rate must lie between 0 and 1, got {options.learning_rate}.")
    if (result := folder / "draft").exists():
        raise ValueError(f"{result} exists. Move it away to teach another from the same responses.")
    tasks, datasets = read_sources(options)
    tokenizer, configs = read_pair(options)
    examples = Examples([resolve_task(each) for each in tasks], datasets, tokenizer)
    check_examples(examples, configs, options.max_new_tokens)

    with exclusive(folder, processes()):
        lessons = _lessons(options, examples)
        gc.collect()  # the student needs the target's memory
        draft = load_model(options.assistant_model)
        dtype, settings = draft.dtype, (options.epochs, options.learning_rate)
        run = digest_of(ModelIdentity.of(draft), [path.name for path in lessons.paths], settings)
        checkpoint = folder / "checkpoints" / f"{run}.pt"
        teach(draft.float(), partial(draft_loss, draft, lessons), lessons, *settings, checkpoint)
        with TemporaryDirectory(dir=folder) as scratch:
            draft.to(dtype).save_pretrained(whole := Path(scratch, "draft"))
            tokenizer.save_pretrained(whole)
            whole.rename(result)
        checkpoint.unlink(missing_ok=True)
    print(f"The new draft is in {result}. Compare it with the old one by `check`, on other prompts.")


def _lessons(options: Namespace, examples: Examples) -> Lessons:
    model, drafting = load_pair(options)
    drafting.check_saved(model, examples.tokenizer)
    check_fit(examples, model, drafting, options.max_new_tokens)
    prompts, folder = [each.prompt for each in examples], Path(options.output_dir, "responses")
    paths = respond(model, drafting, prompts, folder, options.max_new_tokens, options.batch_size)
    return Lessons(model, paths, default_device())
