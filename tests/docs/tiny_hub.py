"""Writes a Hugging Face cache in which every model that the manual uses is a tiny random one."""

import re
import shutil
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models

from stores import hub
from tests.docs.pages import PAGES, code_blocks
from tests.models.builders import tiny_encoder
from tests.pipeline.networks.own_models import save_model
from tests.pipeline.pictures import write_tiny_weights

UNPINNED_COMMIT = "0" * 40


def write_tiny_hub(cache: Path) -> None:
    weights = write_tiny_weights(cache / "built")
    add_text_tower(weights / hub.SIGLIP)
    for repo in hub.TEXT_ENCODERS:
        tiny_encoder(weights / repo)
    for repo in unpinned_timm_models():
        save_model(weights / repo)
    for repo in hub.PINNED:
        if not (weights / repo).exists():  # `pool5 download` copies these, and no example that is run loads them
            (weights / repo).mkdir()
            (weights / repo / hub.WEIGHTS).touch()
    for folder in weights.glob("*/*"):
        add_to_cache(cache, folder.relative_to(weights).as_posix(), folder)


def unpinned_timm_models() -> set[str]:
    code = "".join(block.code for page in PAGES for block in code_blocks(page))
    return set(re.findall(r"=(timm/[\w.-]+)", code)) - hub.PINNED.keys()


def add_to_cache(cache: Path, repo: str, folder: Path) -> None:
    revision = hub.PINNED[repo].revision if repo in hub.PINNED else "main"
    commit = UNPINNED_COMMIT if revision == "main" else revision
    entry = cache / f"models--{repo.replace('/', '--')}"
    shutil.copytree(folder, entry / "snapshots" / commit)
    (entry / "refs").mkdir()
    (entry / "refs/main").write_text(commit)


def add_text_tower(siglip: Path, width: int = 64) -> None:
    """Add a text tower of one layer, and a tokenizer that spells words letter by letter."""
    pieces = ["</s>", "<unk>", " ", *string.ascii_lowercase]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    tokenizer.save(str(siglip / "tokenizer.json"))
    (siglip / hub.CONFIG).write_text("{}")
    shapes = {
        "embeddings.token_embedding.weight": (len(pieces), width),
        "embeddings.position_embedding.weight": (64, width),
        "head.weight": (768, width),
        "head.bias": (768,),
    }
    layer = "encoder.layers.0"
    for norm in ("final_layer_norm", f"{layer}.layer_norm1", f"{layer}.layer_norm2"):
        shapes |= {f"{norm}.weight": (width,), f"{norm}.bias": (width,)}
    for linear in ("mlp.fc1", "mlp.fc2", *(f"self_attn.{part}_proj" for part in ("q", "k", "v", "out"))):
        shapes |= {f"{layer}.{linear}.weight": (width, width), f"{layer}.{linear}.bias": (width,)}
    rng = np.random.default_rng(0)
    tensors = {f"text_model.{name}": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(load_file(siglip / hub.WEIGHTS) | tensors, siglip / hub.WEIGHTS)
