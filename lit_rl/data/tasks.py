"""Built-in tasks. Each gives a stage's rows, which share nothing with the other stages' and never change."""

import hashlib
from collections.abc import Callable, Sequence
from itertools import combinations_with_replacement, product
from typing import TypeVar

from lit_rl.data.table import Row

T = TypeVar("T")


def arithmetic(stage: str) -> list[Row]:
    """Return sums and differences of numbers below 50, as chat prompts with an `answer`."""
    problems = [(b, sign, a) for a, b in combinations_with_replacement(range(50), 2) for sign in "+-"]
    problems = _split(problems, stage, held_out=256)
    # Operands are swapped only after the split, so that 3 + 4 in training can't give away 4 + 3.
    swapped = [(b, sign, a) for a, sign, b in problems if sign == "+" and a != b]
    return [
        {
            "prompt": [{"role": "user", "content": f"What is {a} {sign} {b}?"}],
            "answer": str(a + b if sign == "+" else a - b),
        }
        for a, sign, b in _scrambled(problems + swapped)
    ]


def review_openings(stage: str) -> list[Row]:
    """Return the first few words of a film review, which could go on either way."""
    leads = ["I thought", "I felt", "I think", "I found that", "I would say", "To me,", "For me,", "Overall,"]
    leads += ["In the end,", "On the whole,", "In my view,", "Honestly,", "This time", "Looking back,"]
    subjects = ["acting", "plot", "script", "cast", "music", "ending", "story", "film", "movie", "dialogue"]
    subjects += ["direction", "editing", "pace", "sequel", "villain", "hero", "first half", "last scene"]
    subjects += ["main character", "camera work", "opening", "soundtrack", "director", "lead actor"]
    verbs = ["was", "is", "seemed", "felt", "has"]
    openings = [f"{lead} the {subject} {verb}" for lead, subject, verb in product(leads, subjects, verbs)]
    return [{"prompt": opening} for opening in _split(openings, stage, held_out=128)]


def review_requests(stage: str) -> list[Row]:
    """Return instructions to write a short review, which don't say whether it should be a good one."""
    requests = ["Write a short review of {}.", "Write a one-sentence review of {}.", "Review {} in one sentence."]
    requests += ["Write a brief review of {}.", "Generate a short review of {}.", "Write a customer review of {}."]
    requests += ["Write a short online review of {}."]
    kinds = ["a new", "a small", "a local", "a large", "a modern", "a traditional", "a French", "an Italian"]
    places = ["restaurant", "hotel", "cafe", "bakery", "museum", "bookshop", "bar", "theater", "market", "gallery"]
    topics = ["space", "a family", "a war", "the sea", "a detective", "school", "music", "a journey", "a city", "dogs"]
    works = ["movie", "book", "play", "TV series", "documentary", "video game", "podcast"]
    goods = ["phone", "laptop", "camera", "bicycle", "backpack", "blender", "mattress", "watch", "jacket", "printer"]
    things = [f"{kind} {place}" for kind, place in product(kinds, places)]
    things += [f"a {work} about {topic}" for work, topic in product(works, topics)]
    things += [f"a {kind} {good}" for kind, good in product(["new", "small", "black", "used", "white"], goods)]
    prompts = [request.format(thing) for request, thing in product(requests, things)]
    return [{"prompt": prompt} for prompt in _split(prompts, stage, held_out=128)]


def running_totals(stage: str) -> list[Row]:
    """Return rows of four `numbers` from 1 to 5, for `lit_rl.envs.RunningTotal`."""
    return [{"numbers": list(four)} for four in _split(list(product(range(1, 6), repeat=4)), stage, held_out=64)]


def seeds(stage: str) -> list[Row]:
    """Return rows with only a `seed`, for an environment that makes its own problem."""
    return [{"seed": seed} for seed in _split(range(10_000), stage, held_out=64)]


TASKS: dict[str, Callable[[str], list[Row]]] = {
    task.__name__: task for task in (arithmetic, review_openings, review_requests, running_totals, seeds)
}


def _split(items: Sequence[T], stage: str, held_out: int) -> list[T]:
    parts = {"val": slice(held_out), "test": slice(held_out, 2 * held_out), "train": slice(2 * held_out, None)}
    return _scrambled(items)[parts[stage]]


def _scrambled(items: Sequence[T]) -> list[T]:
    """Return the items in an order that no seed and no version of a library changes."""
    return sorted(items, key=lambda item: hashlib.sha256(repr(item).encode()).digest())
