"""Opens a repository on the Hub for an upload."""

from typing import Any

from huggingface_hub import HfApi, RepoUrl


def open_repository(api: HfApi, repo_id: str, repo_type: str, private: bool | None) -> tuple[RepoUrl, list[str]]:
    """Create it if need be. Returns its address and its files."""
    url = api.create_repo(repo_id, repo_type=repo_type, private=private, exist_ok=True)
    info: Any = api.repo_info(url.repo_id, repo_type=repo_type)
    # The client ignores `private` for a repository that exists.
    if private and not info.private:
        raise ValueError(f"{url.repo_id} exists and is public. Choose another name, or ask for a public upload.")
    return url, [each.rfilename for each in info.siblings or ()]
