"""Classes with every kind of place that a setting's text can lie in."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Part:
    template: str | None = None
    weight: int = 1


class Judge:
    def __init__(
        self,
        text: str | None = None,
        stop: str | list[str] | None = None,
        anything=None,
        extra: dict[str, Any] | None = None,
        part: Part | None = None,
        api_key: str = "",
    ):
        self.text, self.stop, self.anything, self.extra, self.part = text, stop, anything, extra, part

    def __call__(self, completions):
        return [len(text) for text in completions]

    def __repr__(self):
        return repr(vars(self))


class Loose(Judge):
    def __init__(self, **options):
        super().__init__()
        self.options = dict(options)


@dataclass
class Holder:
    text: str | None = None
    stop: str | list[str] | None = None
    anything: Any = None
    extra: dict[str, Any] | None = None
    many: list[str] | None = None
    parts: dict[str, str | Part] | None = None
    judge: Judge | None = None

    def described(self):
        judge = {name: value for name, value in vars(self.judge).items() if name != "part"}
        return vars(self) | {"judge": judge, "parts": {name: vars(part) for name, part in self.parts.items()}}
