"""NB: multinomial naive Bayes over the words of the posts that mention each user."""

from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from models.camn.history import Groups, at
from models.camn.ranker import Queries, Ranker, State
from models.tensors import prefixed, under
from models.text.tfidf import Tfidf, sparse_from, sparse_state
from models.training.loop import Trainer
from stores.tables import Table

BACKGROUND_WORDS = 1000  # Dirichlet smoothing towards all posts; add-one would favour the much mentioned
FORMAT_1_BACKGROUND_WORDS = 1000  # later runs keep their own


class BayesRanker(Ranker):
    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        self.background_words = BACKGROUND_WORDS
        posts = self.history.words(table)
        self.lexicon = Tfidf.fit(posts, self.config.min_count)
        self.counts = self.lexicon.counts(posts)

    def score(self, queries: Queries) -> np.ndarray:
        view, candidates = queries.view, queries.candidates
        mentions = sparse.csr_matrix(
            (np.ones(len(view.posts)), (view.users, view.posts)), (view.size, len(view.visible))
        )
        lift = mentions @ self.counts  # (users, words)
        totals = np.asarray(lift.sum(axis=1)).ravel()
        background = np.asarray(lift.sum(axis=0)).ravel() + 1
        # log P(word | user), less the part that is the same for every user
        lift.data = np.log1p(lift.data * background.sum() / (self.background_words * background[lift.indices]))
        posts = self.lexicon.counts(self.history.words(queries.table))
        lengths = np.asarray(posts.sum(axis=1)).ravel()[candidates.queries]
        logits = np.log(at(view.counts, queries.authors[candidates.queries], candidates.users) + 0.1)
        logits -= lengths * np.log(totals[candidates.users] + self.background_words)
        for user, pairs in Groups(candidates.users, np.arange(len(logits))):
            logits[pairs] += (posts[candidates.queries[pairs]] @ lift[user].T).toarray().ravel()
        return logits

    def state(self) -> State:
        vocabulary = {"words": self.lexicon.words, "background_words": self.background_words}
        return vocabulary, {"idf": self.lexicon.idf, **prefixed("counts", sparse_state(self.counts))}

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.background_words = vocabulary.get("background_words", FORMAT_1_BACKGROUND_WORDS)
        self.lexicon = Tfidf(vocabulary["words"], tensors["idf"].numpy())
        self.counts = sparse_from(under("counts", tensors))
