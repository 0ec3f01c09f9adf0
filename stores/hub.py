"""Finds the files of pretrained models: on the Hugging Face hub at a pinned revision, or in a `--weights` folder."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stores.errors import InputError, Pool5Error
from stores.files import StrPath, copy_file

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
SIGLIP = "google/siglip-base-patch16-224"
HOW_TO_SAVE = "`timm.models.save_for_hf(model, FOLDER, safe_serialization=True)` writes a folder that it can use."


@dataclass(frozen=True)
class Pretrained:
    """The hub revision of a model, and the files of it that pool5 needs."""

    revision: str
    files: tuple[str, ...] = (WEIGHTS,)


_WITH_TEXT = (WEIGHTS, CONFIG, "tokenizer.json")
PINNED = {
    "timm/vgg16.tv_in1k": Pretrained("b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"),
    "timm/resnet18.tv_in1k": Pretrained("bbd144b3e5565108aad885f145491d11bc6ce807"),
    "timm/resnet34.tv_in1k": Pretrained("1b7b21cca82ff974d341713f777bf740c2db38c4"),
    "timm/resnet50.tv_in1k": Pretrained("78f3ecfdb38e06d9b8397f662e7ab8fee96026fa"),
    # Not pinned: the hash in a store's recipe still refuses weights that have changed.
    "timm/resnet101.tv_in1k": Pretrained("main"),
    "timm/resnet152.tv_in1k": Pretrained("main"),
    "timm/inception_v3.tv_in1k": Pretrained("393d84cc85c467d8fbc0dc81a65c04e87a32572c"),
    SIGLIP: Pretrained("7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed", _WITH_TEXT),
    "sentence-transformers/all-MiniLM-L6-v2": Pretrained("1110a243fdf4706b3f48f1d95db1a4f5529b4d41", _WITH_TEXT),
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": Pretrained(
        "e8f8c211226b894fcb81acc59f3b34ba3efd5f42", _WITH_TEXT
    ),
}
TEXT_ENCODERS = tuple(repo for repo in PINNED if repo.startswith("sentence-transformers/"))


def fetch(repo: str, weights: StrPath | None = None, files: Iterable[str] | None = None) -> Path:
    """The folder that holds a model's files (all, or just `files`): under `weights` if given, else the hub's cache."""
    if repo not in PINNED:
        raise InputError(f"Unknown model {repo!r}. Choose from: {', '.join(PINNED)}.")
    return fetch_revision(repo, PINNED[repo].revision, weights, files or PINNED[repo].files)


def fetch_revision(repo: str, revision: str, weights: StrPath | None, files: Iterable[str]) -> Path:
    """Like `fetch`, for a model that is not in PINNED. In the hub's cache, the folder is named after the commit."""
    if weights is None:
        paths = [_download_to_cache(repo, revision, name) for name in files]
        return paths[0].parent
    folder = Path(weights, repo).expanduser()
    for name in files:
        if not (folder / name).is_file():
            raise InputError(
                f"{folder / name} is missing. On a machine with a network, run `pool5 download {weights}` "
                "and copy that folder here. Other networks than the usual ones need its --features."
            )
    return folder


def _download_to_cache(repo: str, revision: str, name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repo, name, revision=revision))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
            raise InputError(
                f"The Hugging Face hub has no {repo} at {revision}, or it is private or gated. "
                "Check the name, and for a private or gated model set HF_TOKEN."
            ) from error
        if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, errors.LocalEntryNotFoundError):
            raise InputError(
                f"The Hugging Face hub has no {name} for {repo}. Check the name. pool5 loads only safetensors: "
                f"{HOW_TO_SAVE}"
            ) from error
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Pool5Error(
            f"Could not download {repo} from the Hugging Face hub: {cause}\n"
            "Check the network and try again, or run `pool5 download DIR` on a machine that has one, "
            "copy DIR here and pass --weights DIR."
        ) from error


def download(repos: Iterable[str], weights: StrPath) -> None:
    """Copy these models from the hub into a `--weights` folder."""
    for repo in repos:
        cached = fetch(repo)
        for name in PINNED[repo].files:
            copy_file(cached / name, Path(weights, repo, name).expanduser())
