"""CAMN's settings, presets and variants."""

from dataclasses import dataclass, replace

from models.config import Config
from stores.errors import InputError

MEMORY_VARIANTS = ("coa", "tva", "ita", "au-hmnn")
QUERY_VARIANTS = ("lstm-cnn", "dan", "mlan")  # networks without memories
LINEAR_VARIANTS = ("pmpr", "car")
TEXT_ONLY_VARIANTS = ("au-hmnn", *LINEAR_VARIANTS, "nb")
VARIANTS = ("relevance", *MEMORY_VARIANTS, *QUERY_VARIANTS, *LINEAR_VARIANTS, "nb")


@dataclass(kw_only=True)
class CamnConfig(Config):
    """The settings of every variant. The values here are those of the default, `relevance`."""

    dimension: int = 32  # d
    hops: int = 1  # K
    memories: int = 3  # N, posts in a user's memory; under `relevance`, of each of its three kinds
    dropout: float = 0.2
    words: int = 64  # T, the most words read of a post; under `relevance`, the encoder's tokens
    min_count: int = 2  # rarer words are dropped
    pictures: bool = True
    features: tuple[str, ...] = ()  # feature sets to read; by default the best that the store has
    encoder: str | None = "auto"  # of `relevance`: auto, english, multilingual, a folder, or none for words alone
    min_candidates: int = 20  # an author's own list is made up to this with widely mentioned users
    max_candidates: int = 200
    new_author_candidates: int = 50  # for an author who has mentioned no one

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(0, "hops", "dropout", "min_candidates")
        self.require_at_least(1, "dimension", "memories", "min_count", "max_candidates", "new_author_candidates")
        self.require_at_least(3, "words")
        if self.variant not in VARIANTS:
            raise InputError(f"camn has no variant named {self.variant!r}. Choose from {', '.join(VARIANTS)}.")
        if self.dropout >= 1:
            raise InputError(f"dropout is {self.dropout}. Set it below 1.")


def configure(preset: str, variant: str | None) -> CamnConfig:
    """The variant chooses the model; the preset chooses the split, the candidates and the default variant."""
    if variant is None or variant == "default":
        variant = "coa" if preset == "paper" else "relevance"
    config = CamnConfig(
        preset=preset,
        variant=variant,
        batch_size=128,
        learning_rate=3e-3,
        learning_rate_decay=0.9,
        weight_decay=1e-3,
    )
    if variant == "relevance":
        config = replace(config, epochs=10, learning_rate=6e-3, learning_rate_decay=0.75, weight_decay=3e-2)
    if variant in MEMORY_VARIANTS + QUERY_VARIANTS:
        config = _published_network(config)
    if variant != "relevance":
        config = replace(config, encoder=None, pictures=variant not in TEXT_ONLY_VARIANTS)
    if preset == "paper":  # section 4.2: 80/20, and 20% of the 80 for development
        config = replace(config, test_share=0.2, validation_share=0.16, min_candidates=0)
    return config


def _published_network(config: CamnConfig) -> CamnConfig:
    """With the paper's sizes and training settings."""
    return replace(
        config,
        dimension=300,
        hops=7,
        memories=5,
        words=31,
        weight_decay=9e-9,
        learning_rate=0.01,
        learning_rate_decay=1.0,
        batch_size=512,
        epochs=40,
        patience=10,
    )
