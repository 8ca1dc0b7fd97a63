"""Facts to plant in a text, and the questions that ask for them."""

from dataclasses import dataclass

import numpy as np

NUMBERED = "code for the door", "number of the locker", "serial number of the engine", "combination of the safe"
NAMED = "name of the captain's cat", "password for the server"
CONSONANTS, VOWELS = "bdfgklmnprstvz", "aeiou"
GAPS = (". ", "。", "\n"), (" ",)  # between sentences, and between words


@dataclass(frozen=True)
class Fact:
    subject: str
    value: str  # new for each seed, so that no model can know or guess it

    @property
    def sentence(self) -> str:
        return f"The {self.subject} is {self.value}."

    def is_in(self, answer: str) -> bool:
        return self.value.lower() in answer.lower()


def draw_facts(random: np.random.Generator, count: int = 1) -> list[Fact]:
    """Makes up facts about different subjects."""
    subjects = random.choice([*NUMBERED, *NAMED], count, replace=False).tolist()
    return [Fact(one, str(random.integers(10_000, 100_000)) if one in NUMBERED else _name(random)) for one in subjects]


def _name(random: np.random.Generator) -> str:
    return "".join(random.choice([*letters]) for letters in (CONSONANTS, VOWELS) * 3).capitalize()


def question(facts: list[Fact]) -> str:
    """Asks for all of these facts."""
    return f"What is {', and what is '.join(f'the {fact.subject}' for fact in facts)}?"


def plant(fact: Fact, text: str, depth: float) -> str:
    """Puts the fact before the sentence at this share of the text or, if that is far off, before the word."""
    place = round(depth * len(text))
    sentence, word = (
        max(text.rfind(end, 0, place) + len(end) if end in text[:place] else 0 for end in ends) for ends in GAPS
    )
    start = next((start for start in (sentence, word) if place - start <= len(text) // 20), place)
    return f"{text[:start]}{fact.sentence} {text[start:]}"
