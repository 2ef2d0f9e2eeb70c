"""Rewards and tools that a checkpoint stores by their import paths."""

from tests.support.runs import early_letters


class Judge:
    def __init__(self, scale, api_key=None, url="", headers=None):
        self.scale, self._api_key, self.url, self.headers = scale, api_key, url, headers

    def __call__(self, completions):
        return [self.scale * score for score in early_letters(completions)]


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b
