"""CQA's settings, presets and variants."""

from dataclasses import dataclass
from typing import Literal

from models.config import Config
from stores.errors import InputError


@dataclass(frozen=True)
class Variant:
    """A row of the paper's Tables 2 and 3, as the parts that it is made of."""

    fusion: str  # a key of fusion.FUSIONS
    matching: tuple[str, ...] = ()  # the auxiliary tasks; with none, training is stage 1 alone
    fine_tuning: bool = True  # stage 3
    text: Literal["cnn", "mean"] | None = "cnn"
    pictures: bool = True
    widening: float = 1.0  # of `dimension` and `attention_dimension`
    extra_layers: int = 0  # after the joint embedding


IMAGE_TO_TEXTS = "image-to-texts"
TEXT_TO_IMAGES = "text-to-images"
BOTH = (IMAGE_TO_TEXTS, TEXT_TO_IMAGES)
CHANCE = ("random", "weighted-random")
NETWORKS = {
    "image-only": Variant("image", text=None),
    "text-only": Variant("text", pictures=False),
    "dual-net": Variant("sum-product", text="mean"),
    "concat": Variant("concat"),
    "sum-product": Variant("sum-product"),
    "san-1": Variant("san-1"),
    "san-2": Variant("san-2"),
    "hie-co-att": Variant("co-attention"),
    "mcb": Variant("mcb"),
    "san-big-att": Variant("san-1", widening=1.4),  # about as many weights as the full model
    "san-big-fc": Variant("san-1", extra_layers=2),
    "no-image-weight": Variant("san-1", BOTH),
    "no-auxiliary": Variant("weighted-attention"),
    "no-image-to-texts": Variant("weighted-attention", (TEXT_TO_IMAGES,)),
    "no-text-to-images": Variant("weighted-attention", (IMAGE_TO_TEXTS,)),
    "no-attention": Variant("global-weight", BOTH),
    "no-fine-tuning": Variant("weighted-attention", BOTH, fine_tuning=False),
    "full": Variant("weighted-attention", BOTH),
}
VARIANTS = (*CHANCE, *NETWORKS)
DEFAULT_ONLY = ("encoder", "max_tokens", "history", "siglip_titles")
PAPER_ONLY = (
    "length",
    "embedding",
    "filters",
    "dimension",
    "attention_dimension",
    "expert_dimension",
    "matching_dimension",
    "matching_batch_size",
    "dropout",
)


@dataclass(kw_only=True)
class CqaConfig(Config):
    """CQA's settings, besides those that every model has."""

    tasks: Literal["both", "categories", "experts"] = "both"  # of those that the table has labels for
    min_category_questions: int | None = None  # rarer ones fold into their parents; None scales with the table
    min_expert_answers: int | None = None  # None scales with the table
    max_experts: int = 1000  # the most active are kept
    pictures: bool = True
    features: tuple[str, ...] = ()  # feature sets that the default reads; by default the best that the store has

    # The default preset.
    encoder: str = "auto"  # auto, english, multilingual, none, or a folder with a BERT sentence encoder
    max_tokens: int = 128  # that the encoder reads of a question
    history: bool = True  # use who asks and when
    siglip_titles: int = 500  # training titles that SigLIP reads at most; more are slower and more accurate

    # The paper's networks.
    length: int = 160  # words read of a question
    embedding: int = 128
    filters: tuple[int, ...] = (128, 256, 256)  # for widths 1, 2, 3, ...
    dimension: int = 1024  # of v_T and v_I
    attention_dimension: int = 512
    expert_dimension: int = 128
    matching_dimension: int = 256
    matching_batch_size: int = 32
    dropout: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "min_category_questions", "min_expert_answers", "max_experts", "length", "embedding")
        self.require_at_least(2, "dimension", "attention_dimension", "expert_dimension", "matching_dimension")
        self.require_at_least(2, "batch_size", "matching_batch_size", "max_tokens")
        self.require_at_least(0, "siglip_titles")
        if min(self.filters, default=0) < 1:
            raise InputError(f"filters is {self.filters}. Give a count for each width, such as 128,256,256.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout is {self.dropout}. Set it to at least 0 and below 1.")
        if self.variant and self.variant not in VARIANTS:
            raise InputError(f"cqa has no variant named {self.variant!r}. Choose from {', '.join(VARIANTS)}.")
        if self.variant:
            self._refuse_changes(DEFAULT_ONLY, owner="the default preset")
        else:
            self._refuse_changes(PAPER_ONLY, owner="--preset paper and the variants")

    def _refuse_changes(self, names: tuple[str, ...], owner: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(CqaConfig, name):
                raise InputError(f"{name} is a setting of {owner}, and would do nothing here. Leave it out.")


def configure(preset: str, variant: str | None) -> CqaConfig:
    """The settings of a preset and variant. Every variant is one of the paper's, so naming one implies that preset."""
    variant = None if variant == "default" else variant
    if preset == "paper" or variant:
        return CqaConfig(
            preset="paper",
            variant=variant or "full",
            refit=False,
            epochs=25,
            patience=5,
            batch_size=128,
            learning_rate_decay=0.95,
            weight_decay=1e-6,
        )
    return CqaConfig(epochs=12, batch_size=128, learning_rate=0.01, learning_rate_decay=0.75, precision="float32")
