"""The paper preset: prepares the inputs of six `LstmNetwork`s, one for each task, and trains them in turn."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.devices import inference, one_thread
from models.possession.glove import Vectors, read_vectors, side_by_side
from models.possession.labels import TASKS, UNLABELLED, Scores
from models.possession.lstm_network import LstmNetwork
from models.possession.pairs import Context, LabelledPairs, Pairs
from models.possession.scorer import Scorer, State
from models.possession.tokens import normalise, tokenize
from models.text.words import PAD, Vocabulary
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import Table
from stores.tables.markup import PlainText

PREDICTION_BATCH = 256
CHARACTERS_PER_TOKEN = 20  # far above any real text's; what lies beyond is never tokenised
SPECIAL_WORDS = ("<PAD>", "<UNKNOWN>")  # the first of the vocabulary, with vectors of zeros


@dataclass
class VectorCache:
    """Keeps the word vectors of a run's whole table, so that the GloVe files are read once for all folds.

    The vectors are frozen, so keeping those of held-out words leaks nothing.
    """

    table: Table
    vectors: dict[bool, Vectors] = field(default_factory=dict)  # by whether the tags' words are among them


class LstmScorer(Scorer):
    """Holds the six networks, and the word vectors that they share."""

    vocabulary: Vocabulary
    one_hot_tags: list[str]  # the tags that have an input of their own
    glove: Tensor  # (words, width) float16
    networks: nn.ModuleDict
    vector_cache: VectorCache | None = None

    def fit(self, train: LabelledPairs, validation: LabelledPairs | None, trainer: Trainer) -> None:
        self._fit_inputs(train.pairs.table)
        train_batches = self._batch_of_each_task(train)
        validation_batches = self._batch_of_each_task(validation) if validation else {}
        validated_tasks = [task for task in train_batches if task in validation_batches]
        other_tasks = [task for task in train_batches if task not in validation_batches]
        self.unvalidated_tasks = other_tasks if validation else []

        self.networks = nn.ModuleDict()
        best_epochs = dict(trainer.planned_epochs)
        for task in validated_tasks:
            weights = self.label_weights(train.labels, task)
            best_epochs[task] = self._fit_task(task, weights, trainer, train_batches[task], validation_batches[task])
        for task in other_tasks:
            weights = self.label_weights(train.labels, task)
            self._fit_task(task, weights, trainer, train_batches[task], epochs=self._borrowed_epochs(best_epochs))

    def _fit_inputs(self, train: Table) -> None:
        """Choose what the networks read, and load the word vectors."""
        if not self.config.vectors:
            raise InputError("The paper's network needs GloVe vectors. Give --vectors FILE, once for each file.")
        self.choose_inputs(train)
        if not (self.config.text or self.picture_width or self.reads_tags):
            raise InputError(
                "There are no pictures to train on, and image-only reads nothing else. Use --variant text."
            )
        tags = self.top_tags(train) if self.config.one_hot_tags else []
        self.one_hot_tags = sorted(set(chain.from_iterable(tags)))

        cache = self.vector_cache or VectorCache(train)
        if self.reads_tags not in cache.vectors:
            cache.vectors[self.reads_tags] = self._read_vectors(cache.table)
        vectors = cache.vectors[self.reads_tags]
        self.vocabulary = Vocabulary([*SPECIAL_WORDS, *vectors.words])
        matrix = F.pad(torch.from_numpy(vectors.matrix), (0, 0, len(SPECIAL_WORDS), 0))
        self.glove = matrix.to(self.resources.device)

    def _read_vectors(self, table: Table) -> Vectors:
        texts = {PlainText(text).text for text in set(table["text"])}
        needed = {_glove_word(token.text) for text in texts for token in tokenize(text)}
        needed.update(*self._tag_words(table))
        files = [read_vectors(path, needed, self.config.spare_words) for path in self.config.vectors]
        if all(needed.isdisjoint(file.words) for file in files):
            raise InputError("The vector files hold no word of these posts. Give GloVe files for their language.")
        return side_by_side(files)

    def _batch_of_each_task(self, labelled: LabelledPairs) -> dict[str, Batch]:
        """For each task that has labels, the inputs and the label of all the pairs that have one."""
        inputs = self._inputs(labelled.pairs)
        batches = {}
        for task, truth in labelled.labels.items():
            is_labelled = truth != UNLABELLED
            if is_labelled.any():
                batches[task] = _rows_of(inputs | {"label": truth}, is_labelled)
        return batches

    def _borrowed_epochs(self, best_epochs: dict[str, int]) -> int | None:
        """The epochs of a task with no validation labels: the median of the other tasks' best. None means all."""
        if best_epochs:
            return statistics.median_high(best_epochs.values())
        if self.unvalidated_tasks:
            return min(self.config.patience, self.config.epochs)
        return None

    @one_thread()
    def _fit_task(
        self,
        task: str,
        label_weights: np.ndarray,
        trainer: Trainer,
        train_batch: Batch,
        validation_batch: Batch | None = None,
        epochs: int | None = None,
    ) -> int:
        """Train this task's network, and return its best epoch."""
        network = self._new_network(task)
        self.networks[_network_name(task)] = network
        weight = torch.tensor(label_weights, dtype=torch.float32, device=self.resources.device)
        pair_count = len(train_batch["label"])

        def batches(rng: np.random.Generator) -> Iterator[Batch]:
            return _minibatches(train_batch, shuffled(pair_count, self.config.batch_size, rng))

        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(network(batch, self.glove), batch["label"], weight, reduction="none").mean()

        def validate() -> float:
            assert validation_batch
            total = sum(loss(batch).item() * len(batch["label"]) for batch in self._in_order(validation_batch))
            return -total / len(validation_batch["label"])

        steps = math.ceil(pair_count / self.config.batch_size)
        return trainer.fit(
            task, network, batches, loss, validate if validation_batch else None, epochs=epochs, steps=steps
        )

    def logits(self, pairs: Pairs) -> Scores:
        parts: dict[str, list[Tensor]] = {task: [] for task in TASKS if _network_name(task) in self.networks}
        with inference(self.resources.device, self.config.precision):
            for batch in self._in_order(self._inputs(pairs)):
                for task in parts:
                    parts[task].append(self.networks[_network_name(task)](batch, self.glove))
        return {task: torch.cat(logits).float().cpu().numpy() for task, logits in parts.items()}

    def state(self) -> State:
        vocabulary = {"words": self.vocabulary.words, "one_hot_tags": self.one_hot_tags}
        return vocabulary, {"glove": self.glove, **self.networks.state_dict()}

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.vocabulary = Vocabulary(vocabulary["words"])
        self.one_hot_tags = vocabulary.get("one_hot_tags", [])  # release 0.1.0 had none
        self.glove = tensors.pop("glove").to(self.resources.device)
        trained_tasks = [task for task in TASKS if f"{_network_name(task)}.output.bias" in tensors]
        self.networks = nn.ModuleDict({_network_name(task): self._new_network(task) for task in trained_tasks})
        self.networks.load_state_dict(tensors)
        self.networks.to(self.resources.device).eval()

    def _new_network(self, task: str) -> LstmNetwork:
        return LstmNetwork(
            glove_width=self.glove.shape[1],
            marker_width=self.config.marker,
            hidden_width=self.config.hidden,
            picture_width=self.picture_width + len(self.one_hot_tags),
            label_count=len(TASKS[task]),
            reads_text=self.config.text,
            reads_tags=self.reads_tags and not self.config.one_hot_tags,
        )

    def _inputs(self, pairs: Pairs) -> Batch:
        """The networks' inputs for all of these pairs, as one batch."""
        limit = self.config.max_tokens
        windows = [_words_around_possessee(context, limit) for context in pairs.contexts(limit * CHARACTERS_PER_TOKEN)]
        words = self._encode([window_words for window_words, _ in windows])
        is_possessee = np.zeros_like(words)
        for row, (_, flags) in enumerate(windows):
            is_possessee[row, : len(flags)] = flags
        tags = self._encode(self._tag_words(pairs.table))
        picture = self.pooled_features(pairs.table, self.picture, self.picture_width)
        if self.one_hot_tags:
            picture = np.hstack([picture, self._one_hot(pairs.table)])
        return {"words": words, "is_possessee": is_possessee, "tags": tags, "picture": picture}

    def _encode(self, texts: list[list[str]]) -> np.ndarray:
        """(texts, words): the number of each word, padded to the longest text."""
        longest = max(map(len, texts))
        return self.vocabulary.encode(texts, max(1, longest))

    def _tag_words(self, table: Table) -> list[list[str]]:
        tag_texts = [" ".join(tags) for tags in self.top_tags(table)]
        return [[normalise(token.text) for token in tokenize(text)] for text in tag_texts]

    def _one_hot(self, table: Table) -> np.ndarray:
        """(rows, known tags): 1 where the row's picture has that tag."""
        column_of_tag = {tag: column for column, tag in enumerate(self.one_hot_tags)}
        encoded = np.zeros((len(table), len(column_of_tag)), np.float32)
        for row, tags in enumerate(self.top_tags(table)):
            columns = [column_of_tag[tag] for tag in tags if tag in column_of_tag]
            encoded[row, columns] = 1
        return encoded

    def _in_order(self, inputs: Batch) -> Iterator[Batch]:
        rows = in_order(len(inputs["words"]), PREDICTION_BATCH)
        return prefetch(_minibatches(inputs, rows), self.resources.device)


def _network_name(task: str) -> str:
    """A ModuleDict cannot hold "type", which names one of its methods."""
    return f"{task}_network"


def _words_around_possessee(context: Context, limit: int) -> tuple[list[str], list[bool]]:
    """Up to `limit` words with the possessee near their middle, and whether each is part of the possessee."""
    tokens = tokenize(context.text)
    span = context.possessee
    is_possessee = [token.start < span.end and token.end > span.start for token in tokens]
    tokens_before = sum(token.end <= span.start for token in tokens)
    first = max(0, min(tokens_before - limit // 2, len(tokens) - limit))
    window = slice(first, first + limit)
    return [_glove_word(token.text) for token in tokens[window]], is_possessee[window]


def _glove_word(token: str) -> str:
    """Twitter GloVe has one word for all handles and one for all links."""
    word = normalise(token)
    if word.startswith(("http://", "https://", "www.")):
        return "<url>"
    if word.startswith("@") and len(word) > 1:
        return "<user>"
    return word


def _rows_of(batch: Batch, rows: np.ndarray) -> Batch:
    return {name: values[rows] for name, values in batch.items()}


def _minibatches(inputs: Batch, rows_of_each: Sequence[np.ndarray]) -> Iterator[Batch]:
    """Yield batches that are each cut to their own longest text."""
    for rows in rows_of_each:
        batch = _rows_of(inputs, rows)
        longest = (batch["words"] != PAD).sum(axis=1).max()
        for name in ("words", "is_possessee"):
            batch[name] = batch[name][:, : max(1, longest)]
        yield batch
