"""Rewards from 0 to 1 for overlap with a sample's references. They need the `text` extra."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, get_args

from lit_rl.errors import import_extra, require
from lit_rl.rewards.texts import with_references
from lit_rl.types import Prompt

RougeKind = Literal["rouge1", "rouge2", "rougeL"]

# A character of a script that is written without spaces, with its marks. Each counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]\p{M}*"
_WORD = rf"{_UNSPACED}|\p{{Emoji_Presentation}}|(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}\p{{M}}])+"


class _Overlap(ABC):
    def __call__(
        self,
        completions: Sequence[Prompt],
        references: Sequence[Any] | None = None,
        answer: Sequence[Any] | None = None,
    ) -> list[float]:
        pairs = with_references(completions, references, answer)
        return [min(1.0, self._score(text, expected)) for text, expected in pairs]  # BLEU can round to above 1

    @abstractmethod
    def _score(self, text: str, references: list[str]) -> float: ...


class _Words:
    """A tokenizer for rouge-score, whose own drops all but a to z and digits. On those, the two agree."""

    def __init__(self, stem: bool) -> None:
        self._word = import_extra("regex", "text").compile(_WORD)
        self._english = import_extra("rouge_score.tokenizers", "text").DefaultTokenizer(use_stemmer=stem)

    def tokenize(self, text: str) -> list[str]:
        words = self._word.findall(unicodedata.normalize("NFKC", text).casefold())
        return [self._english.tokenize(word)[0] if word.isascii() else word for word in words]


class ROUGE(_Overlap):
    """The ROUGE F-measure against the best reference, by rouge-score, on the words of any script.

    Args:
        kind: Compare words, pairs of words, or the longest common subsequence.
        stem: Reduce English words to their stems first.
    """

    def __init__(self, kind: RougeKind = "rougeL", stem: bool = False) -> None:
        require(kind in get_args(RougeKind), f"ROUGE's kind must be one of {get_args(RougeKind)}, not {kind!r}.")
        self.kind, self.stem = kind, stem
        self._scorer = import_extra("rouge_score.rouge_scorer", "text").RougeScorer([kind], tokenizer=_Words(stem))

    def _score(self, text: str, references: list[str]) -> float:
        return float(self._scorer.score_multi(references, text)[self.kind].fmeasure)


class BLEU(_Overlap):
    """Smoothed sentence BLEU, by sacreBLEU.

    Args:
        tokenize: The name of one of sacreBLEU's tokenizers, such as "13a", "intl", "zh" or "char". The first two
            would take a sentence without spaces for one word, so with them each of its characters is a word.
    """

    def __init__(self, tokenize: str = "13a") -> None:
        metric = import_extra("sacrebleu", "text").BLEU
        require(tokenize in metric.TOKENIZERS, f"tokenize must be one of {list(metric.TOKENIZERS)}, not {tokenize!r}.")
        self.tokenize = tokenize
        self._metric = metric(tokenize=tokenize, effective_order=True)
        self._unspaced = import_extra("regex", "text").compile(_UNSPACED)

    def _score(self, text: str, references: list[str]) -> float:
        if self.tokenize in ("13a", "intl"):
            text, *references = (self._unspaced.sub(r" \g<0> ", each) for each in (text, *references))
        return self._metric.sentence_score(text, references).score / 100


class ChrF(_Overlap):
    """The character n-gram F-score, by sacreBLEU.

    Args:
        word_order: Also count word n-grams up to this length. 2 gives chrF++.
    """

    def __init__(self, word_order: int = 0) -> None:
        require(word_order >= 0, f"word_order must be 0 or more, not {word_order}.")
        self.word_order = word_order
        self._metric = import_extra("sacrebleu", "text").CHRF(word_order=word_order)

    def _score(self, text: str, references: list[str]) -> float:
        return self._metric.sentence_score(text, references).score / 100
