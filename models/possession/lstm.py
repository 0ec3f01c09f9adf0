"""The paper's network (section 5.1, Figure 4), one for each of the six tasks.

Shapes: B pairs, T tokens, G the GloVe vectors side by side, H hidden units,
P pooled picture features and one-hot tags.
"""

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
from models.possession.classifier import Classifier, Labelled, State
from models.possession.finder import normalize, tokenize
from models.possession.glove import Vectors, read_vectors, side_by_side
from models.possession.labels import TASKS, UNLABELLED, Probabilities
from models.possession.pairs import Pairs
from models.text.words import PAD, Vocabulary
from models.training.loader import Batch, in_order, prefetch, shuffled
from models.training.loop import Trainer
from stores.errors import InputError
from stores.tables import Table
from stores.tables.markup import PlainText

PREDICTION_BATCH = 256
CHARACTERS_PER_TOKEN = 20  # far above any real text's; what lies beyond is never tokenised


class Network(nn.Module):
    """One task's classifier. `picture` counts the inputs that go straight to the softmax."""

    def __init__(
        self, glove: int, marker: int, hidden: int, picture: int, tags: bool, labels: int, text: bool = True
    ) -> None:
        super().__init__()
        self.marker = nn.Embedding(2, marker)
        self.text = nn.LSTM(glove + marker, hidden, batch_first=True) if text else None
        self.tags = nn.LSTM(glove, hidden, batch_first=True) if tags else None
        self.output = nn.Linear(hidden * (text + tags) + picture, labels)
        for lstm in filter(None, (self.text, self.tags)):
            # As in Keras, which the paper used: the forget gate starts open.
            nn.init.ones_(lstm.get_parameter("bias_ih_l0")[hidden : 2 * hidden])

    def forward(self, batch: Batch, glove: Tensor) -> Tensor:
        """`glove` is frozen and shared by the six networks, so it is no part of any."""
        parts = []
        if self.text:
            tokens = torch.cat([glove[batch["words"]].float(), self.marker(batch["marks"])], 2)  # (B, T, G + marker)
            parts.append(_last_state(self.text, tokens, batch["words"]))  # (B, H)
        parts.append(batch["picture"])  # (B, P)
        if self.tags:
            parts.append(_last_state(self.tags, glove[batch["tags"]].float(), batch["tags"]))
        return self.output(torch.cat(parts, 1))


def _last_state(lstm: nn.LSTM, inputs: Tensor, words: Tensor) -> Tensor:
    """The state after each row's last word, and zeros for a row with none. Faster than packing."""
    states = F.pad(lstm(inputs)[0], (0, 0, 1, 0))  # (B, 1 + T, H)
    return states[torch.arange(len(words), device=words.device), (words != PAD).sum(1)]


@dataclass
class Tokens:
    words: list[list[str]]
    marks: list[list[bool]]  # which words are the possessee
    tags: list[list[str]]


@dataclass
class Corpus:
    """A run's whole table. The vectors are frozen, so keeping those of held-out words leaks nothing."""

    table: Table
    vectors: dict[bool, Vectors] = field(default_factory=dict)  # by whether the tags' words are among them


class Lstms(Classifier):
    """The six networks, with the word vectors that they share."""

    vocabulary: Vocabulary
    one_hot_tags: list[str]  # the tags that have an input of their own
    glove: Tensor  # (vocabulary, G) float16; zeros for padding and unknown words
    networks: nn.ModuleDict
    corpus: Corpus | None = None

    def fit(self, train: Labelled, validation: Labelled | None, trainer: Trainer) -> None:
        if not self.config.vectors:
            raise InputError("The paper's network needs GloVe vectors. Give --vectors FILE, once for each file.")
        self.choose_inputs(train[0])
        if not (self.config.text or self.picture_width or self.reads_tags):
            raise InputError(
                "There are no pictures to train on, and image-only reads nothing else. Use --variant text."
            )
        tags = self.top_tags(train[0].table) if self.config.one_hot_tags else []
        self.one_hot_tags = sorted(set(chain.from_iterable(tags)))
        vectors = self._vectors(self.corpus or Corpus(train[0].table))
        self.vocabulary = Vocabulary(["<PAD>", "<UNKNOWN>", *vectors.words])
        self.glove = F.pad(torch.from_numpy(vectors.matrix), (0, 0, 2, 0)).to(self.resources.device)
        inputs = self._inputs(train[0])
        held_out = validation and self._inputs(validation[0])
        tasks = _tasks(train)
        validated = [task for task in tasks if validation and task in _tasks(validation)]
        others = [task for task in tasks if task not in validated]
        self.networks = nn.ModuleDict()
        self.unvalidated = others if validation else []
        best_epochs = dict(trainer.planned_epochs)
        for task in (*validated, *others):
            check = _labelled(held_out, validation[1][task]) if validation and held_out and task in validated else None
            epochs = None if check else self._borrowed_epochs(best_epochs)
            weights = self.label_weights(train[1], task)
            best = self._fit_task(task, _labelled(inputs, train[1][task]), check, weights, epochs, trainer)
            if check:
                best_epochs[task] = best

    def _vectors(self, corpus: Corpus) -> Vectors:
        if self.reads_tags not in corpus.vectors:
            texts = {PlainText(text).text for text in set(corpus.table["text"])}
            needed = {_glove_word(token.text) for text in texts for token in tokenize(text)}
            needed.update(*self._tag_words(corpus.table))
            files = [read_vectors(path, needed, self.config.spare_words) for path in self.config.vectors]
            if all(needed.isdisjoint(file.words) for file in files):
                raise InputError("The vector files hold no word of these posts. Give GloVe files for their language.")
            corpus.vectors[self.reads_tags] = side_by_side(files)
        return corpus.vectors[self.reads_tags]

    def _borrowed_epochs(self, best_epochs: dict[str, int]) -> int | None:
        """For a task that was never validated: what was best for the others, rather than all `epochs`."""
        if best_epochs:
            return statistics.median_high(best_epochs.values())
        return min(self.config.patience, self.config.epochs) if self.unvalidated else None

    @one_thread()
    def _fit_task(
        self, task: str, train: Batch, check: Batch | None, weights: np.ndarray, epochs: int | None, trainer: Trainer
    ) -> int:
        self.networks[_key(task)] = network = self._network(task)
        weight = torch.tensor(weights, dtype=torch.float32, device=self.resources.device)
        count, size = len(train["label"]), self.config.batch_size

        def loss(batch: Batch) -> Tensor:
            return F.cross_entropy(network(batch, self.glove), batch["label"], weight, reduction="none").mean()

        def validate() -> float:
            assert check
            return -sum(loss(b).item() * len(b["label"]) for b in self._in_order(check)) / len(check["label"])

        return trainer.fit(
            task,
            network,
            lambda rng: _batches(train, shuffled(count, size, rng)),
            loss,
            validate if check else None,
            epochs=epochs,
            steps=-(-count // size),
        )

    def logits(self, pairs: Pairs) -> Probabilities:
        tasks = [task for task in TASKS if _key(task) in self.networks]
        with inference(self.resources.device, self.config.precision):
            batches = self._in_order(self._inputs(pairs))
            scores = [[self.networks[_key(task)](batch, self.glove) for task in tasks] for batch in batches]
        by_task = zip(tasks, zip(*scores, strict=True), strict=True)
        return {task: torch.cat(parts).float().cpu().numpy() for task, parts in by_task}

    def state(self) -> State:
        vocabulary = {"words": self.vocabulary.words, "one_hot_tags": self.one_hot_tags}
        return vocabulary, {"glove": self.glove, **self.networks.state_dict()}

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.vocabulary = Vocabulary(vocabulary["words"])
        self.one_hot_tags = vocabulary.get("one_hot_tags", [])  # release 0.1.0 had none
        self.glove = tensors.pop("glove").to(self.resources.device)
        trained = [task for task in TASKS if f"{_key(task)}.output.bias" in tensors]
        self.networks = nn.ModuleDict({_key(task): self._network(task) for task in trained})
        self.networks.load_state_dict(tensors)
        self.networks.to(self.resources.device).eval()

    def _network(self, task: str) -> Network:
        config = self.config
        sizes = self.glove.shape[1], config.marker, config.hidden, self.picture_width + len(self.one_hot_tags)
        return Network(*sizes, self.reads_tags and not config.one_hot_tags, len(TASKS[task]), config.text)

    def _tokens(self, pairs: Pairs) -> Tokens:
        limit = self.config.max_tokens
        result = Tokens([], [], self._tag_words(pairs.table))
        for text, span in pairs.contexts(limit * CHARACTERS_PER_TOKEN):
            tokens = tokenize(text)
            marks = [token.start < span.end and token.end > span.start for token in tokens]
            first = max(0, min(marks.index(True) - limit // 2, len(tokens) - limit))
            result.words.append([_glove_word(token.text) for token in tokens[first : first + limit]])
            result.marks.append(marks[first : first + limit])
        return result

    def _tag_words(self, table: Table) -> list[list[str]]:
        return [[normalize(token.text) for token in tokenize(" ".join(labels))] for labels in self.top_tags(table)]

    def _inputs(self, pairs: Pairs) -> Batch:
        tokens = self._tokens(pairs)
        words, tags = (self.vocabulary.encode(t, max(1, *map(len, t))) for t in (tokens.words, tokens.tags))
        marks = np.zeros_like(words)
        for row, marked in zip(marks, tokens.marks, strict=True):
            row[: len(marked)] = marked
        picture = self.pooled(pairs, self.picture, self.picture_width)
        if self.one_hot_tags:
            picture = np.hstack([picture, self._one_hot(pairs.table)])
        return {"words": words, "marks": marks, "tags": tags, "picture": picture}

    def _one_hot(self, table: Table) -> np.ndarray:
        """(rows, known tags): 1 where the row's picture has that tag."""
        columns = {tag: column for column, tag in enumerate(self.one_hot_tags)}
        encoded = np.zeros((len(table), len(columns)), np.float32)
        for row, tags in zip(encoded, self.top_tags(table), strict=True):
            row[[columns[tag] for tag in tags if tag in columns]] = 1
        return encoded

    def _in_order(self, inputs: Batch) -> Iterator[Batch]:
        return prefetch(_batches(inputs, in_order(len(inputs["words"]), PREDICTION_BATCH)), self.resources.device)


def _key(task: str) -> str:
    """A ModuleDict cannot hold "type", which names one of its methods."""
    return f"{task}_network"


def _glove_word(token: str) -> str:
    """Twitter GloVe has one word for all handles and one for all links."""
    word = normalize(token)
    if word.startswith(("http://", "https://", "www.")):
        return "<url>"
    return "<user>" if word.startswith("@") and len(word) > 1 else word


def _tasks(labelled: Labelled) -> list[str]:
    return [task for task, truth in labelled[1].items() if (truth != UNLABELLED).any()]


def _labelled(inputs: Batch, truth: np.ndarray) -> Batch:
    return {name: values[truth != UNLABELLED] for name, values in (inputs | {"label": truth}).items()}


def _batches(inputs: Batch, orders: Sequence[np.ndarray]) -> Iterator[Batch]:
    """Each batch is cut to its own longest text."""
    for rows in orders:
        batch = {name: values[rows] for name, values in inputs.items()}
        length = (batch["words"] != PAD).sum(1).max()
        yield batch | {name: batch[name][:, :length] for name in ("words", "marks")}
