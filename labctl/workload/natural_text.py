"""Prompts of natural text and of an exact length: shuffled paragraphs, and then a question for the model to answer.

After random words a model tends to repeat itself or to write nonsense, so speculative decoding accepts far more or far
fewer tokens than it would for real users.
"""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

# Shorter paragraphs are mostly headings, and lines of letters or lists.
_SHORTEST_PARAGRAPH_WORDS = 25


def own_texts() -> list[dict[str, str]]:
    """Requests (`prompt`) with their answers (`output`)."""
    import yaml

    entries: list[dict[str, str]] = yaml.safe_load(Path(__file__).with_name("texts.yaml").read_bytes())
    return entries


@dataclass(frozen=True, slots=True)
class NaturalText:
    """Each text has one item for each token: a word, and then an empty string for each further token of it."""

    paragraphs: Sequence[list[str]]
    questions: Sequence[list[str]]

    @classmethod
    def counted_with(cls, count_tokens: Callable[[str], int]) -> Self:
        @functools.cache
        def tokens_of(word: str) -> list[str]:
            return [word, *[""] * (count_tokens(f"the {word}") - count_tokens("the") - 1)]

        def tokenized(text: str) -> list[str]:
            return [token for word in text.split() for token in tokens_of(word)]

        entries = own_texts()
        # Code and lists would lose their layout, because the words are joined by spaces.
        paragraphs = [each for entry in entries for each in entry["output"].split("\n\n") if "\n" not in each]
        return cls(
            [tokenized(each) for each in paragraphs if len(each.split()) >= _SHORTEST_PARAGRAPH_WORDS],
            [tokenized(f"A new task: {entry['prompt']} Answer in detail.") for entry in entries],
        )

    def words(self, generator: random.Random, count: int, single_token_words: Sequence[str]) -> list[str]:
        """Text of `count` tokens. No paragraph comes twice before all have been used."""
        question = generator.choice([each for each in self.questions if len(each) <= count] or [[]])
        wanted = count - len(question)
        tokens: list[str] = []
        while len(tokens) <= wanted:
            for paragraph in generator.sample(self.paragraphs, len(self.paragraphs)):
                tokens += paragraph
                if len(tokens) > wanted:
                    break
        end = wanted
        while not tokens[end]:  # The last word does not fit whole.
            end -= 1
        return tokens[:end] + generator.choices(single_token_words, k=wanted - end) + question
