"""The file through which transformers' `custom_generate=` finds a judge on the Hub."""

from pathlib import Path

# Repositories keep this file as it was uploaded, so it may use only public names.
PROGRAM = '''"""Decodes with this repository's judge. It needs the judge_generate package."""

from pathlib import Path

REPOSITORY = {repo_id!r}


def generate(model, **arguments):
    try:
        import judge_generate
    except ImportError as error:
        raise ImportError(f"{{REPOSITORY}} needs judge_generate. Install it from its source repository.") from error

    hub = {{name: arguments.pop(name) for name in ("token", "cache_dir", "local_files_only") if name in arguments}}
    arguments.pop("revision", None)
    commit = Path(__file__).parents[1].name  # transformers keeps this file in a folder of that name
    judge = judge_generate.Judge.from_pretrained(REPOSITORY, revision=commit, **hub)
    return judge_generate.generate(model, judge=judge, **arguments)
'''


def write_custom_generate(folder: Path, repo_id: str) -> None:
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate" / "generate.py").write_text(PROGRAM.format(repo_id=repo_id), encoding="utf-8")
