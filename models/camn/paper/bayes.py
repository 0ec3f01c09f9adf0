"""The `nb` variant: multinomial naive Bayes over the words of the posts that mention each user."""

from typing import Any

import numpy as np
from scipy import sparse
from torch import Tensor

from models.camn.arrays import Groups, entries, row_sums
from models.camn.history import View
from models.camn.queries import Queries
from models.camn.scorer import Scorer, State
from models.tensors import prefixed, under
from models.text.tfidf import Tfidf, sparse_from, sparse_state
from models.training.loop import Trainer
from stores.tables import Table

BACKGROUND_WORDS = 1000  # Dirichlet smoothing towards all posts; add-one would favour the much mentioned
FORMAT_1_BACKGROUND_WORDS = 1000  # later runs keep their own
PRIOR_MENTIONS = 0.1  # added to the author's count of each candidate


class BayesScorer(Scorer):
    """Scores a user by the likelihood of the post's words, with the author's mention counts as the prior."""

    def fit(self, table: Table, validation: Queries | None, trainer: Trainer) -> None:
        self.background_words = BACKGROUND_WORDS
        posts = self.history.words(table)
        self.lexicon = Tfidf.fit(posts, self.config.min_count)
        self.word_counts = self.lexicon.counts(posts)

    def score(self, queries: Queries) -> np.ndarray:
        candidates = queries.candidates
        lifts, user_lengths = self._word_lifts(queries.view)
        query_words = self.lexicon.counts(self.history.words(queries.table))
        query_lengths = row_sums(query_words)[candidates.queries]
        mentions = entries(queries.view.mention_counts, queries.authors[candidates.queries], candidates.users)

        logits = np.log(mentions + PRIOR_MENTIONS)
        logits -= query_lengths * np.log(user_lengths[candidates.users] + self.background_words)
        for user, pairs in Groups(candidates.users, np.arange(len(logits))):
            sums = query_words[candidates.queries[pairs]] @ lifts[user].T
            logits[pairs] += sums.toarray().ravel()
        return logits

    def state(self) -> State:
        vocabulary = {"words": self.lexicon.words, "background_words": self.background_words}
        return vocabulary, {"idf": self.lexicon.idf, **prefixed("counts", sparse_state(self.word_counts))}

    def restore(self, vocabulary: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.background_words = vocabulary.get("background_words", FORMAT_1_BACKGROUND_WORDS)
        self.lexicon = Tfidf(vocabulary["words"], tensors["idf"].numpy())
        self.word_counts = sparse_from(under("counts", tensors))

    def _word_lifts(self, view: View) -> tuple[sparse.csr_matrix, np.ndarray]:
        """(users, words): the log of how much likelier a word is than by smoothing alone. Also each user's words."""
        ones = np.ones(len(view.mention_posts))
        shape = view.user_count, len(view.history)
        lifts = sparse.csr_matrix((ones, (view.mention_users, view.mention_posts)), shape) @ self.word_counts
        user_lengths = row_sums(lifts)
        background = row_sums(lifts.T) + 1
        lifts.data = np.log1p(lifts.data * background.sum() / (self.background_words * background[lifts.indices]))
        return lifts, user_lengths
