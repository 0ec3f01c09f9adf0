"""The settings, presets and variants. A preset chooses the network, and a variant chooses its inputs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from models.config import Config
from models.possession.finder import FinderConfig
from models.text.encoder import ENGLISH
from stores.errors import InputError


@dataclass(kw_only=True)
class PossessionConfig(Config, FinderConfig):
    """Holds the settings of a possession run, which `--set` changes."""

    network: Literal["probe", "lstm", "logistic", "majority"] = "probe"
    picture: str | None = "auto"  # the feature set that is pooled, or none; auto is the store's best backbone
    tags: int = 5  # how many of a picture's tags are read
    balance: bool = True  # weigh each label of a task equally, however rare
    min_examples: int = 10  # a label with fewer in the test rows is not scored

    # The probe: linear heads over frozen embeddings.
    encoder: str = ENGLISH
    encoder_layers: int = 3  # middle layers keep the syntax that the last ones pool away
    picture_weight: float = 0.5  # the spread of these features, that of the post's being 1
    tags_weight: float = 0.4
    siglip_weight: float = 1.0  # of the picture's embedding that the store keeps beside its tags
    l2: float = 1.0  # against the summed loss, so it matters less as the labels grow

    # The paper's network. It states none of the sizes.
    vectors: tuple[str, ...] = ()  # GloVe files
    text: bool = True  # false shows it the picture and its tags alone
    one_hot_tags: bool = False  # one input for each tag of the training pictures, in place of their LSTM
    hidden: int = 100
    marker: int = 16  # the width of the possessee embedding
    max_tokens: int = 100  # around the possessee
    spare_words: int = 100_000  # the commonest of each vector file, kept for words unseen in training

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_at_least(1, "min_examples", "encoder_layers", "hidden", "marker", "max_tokens")
        self.require_at_least(0, "tags", "picture_weight", "tags_weight", "siglip_weight", "l2", "spare_words")
        if self.split == "time":
            raise InputError(
                "possession cannot split by time, as pairs have no time. Leave split out, "
                "or give each period a value in a fold column and use --folds."
            )
        if self.vectors and self.network == "probe":
            raise InputError("The default model reads no word vectors. Add --preset paper, or leave out --vectors.")
        if self.network != "lstm" and (self.one_hot_tags or not self.text):
            raise InputError("text and one_hot_tags are settings of the paper's network. Add --preset paper.")

    def input_files(self) -> list[Path]:
        files = []
        for path in map(Path, self.vectors):
            if path.is_file():
                files.append(path)
            elif path.parent.is_file():  # the path names a member of a zip
                files.append(path.parent)
        return files


def default() -> PossessionConfig:
    return PossessionConfig(epochs=6, batch_size=1024, learning_rate=0.03, test_share=0.2, precision="float32")


def paper() -> PossessionConfig:
    return PossessionConfig(
        preset="paper",
        network="lstm",
        picture="inception",
        balance=False,
        refit=False,
        epochs=200,
        patience=10,
        batch_size=32,
        clip=0,
        test_share=0.2,
        validation_share=0.15 * 0.8,  # 15% of what is not tested
        precision="float32",
    )


VARIANTS: dict[str, dict[str, Any]] = {
    "majority": {"network": "majority", "picture": None, "tags": 0},
    "logistic": {"network": "logistic", "picture": None, "tags": 0},
    "text": {"picture": None, "tags": 0},
    "text-inception": {"picture": "inception", "tags": 0},
    "text-resnet": {"picture": "resnet50", "tags": 0},
    "text-tags": {"picture": None, "siglip_weight": 0.0},
    "text-both": {},
    "text-one-hot-tags": {"picture": None, "one_hot_tags": True},
    "image-only": {"text": False},
}
PAPER_VARIANTS = ("text-one-hot-tags", "image-only")  # naming one implies the paper's preset


def configure(preset: str, variant: str | None) -> PossessionConfig:
    name = (variant or "default").replace("+", "-")
    if name == "default":
        name = "text-both"
    if name not in VARIANTS:
        raise InputError(f"possession has no variant named {variant!r}. Use one of {', '.join(VARIANTS)}.")
    config = paper() if preset == "paper" or name in PAPER_VARIANTS else default()
    return replace(config, variant=name, **VARIANTS[name])
