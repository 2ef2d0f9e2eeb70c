"""What a model reads. Work may be shared between two inputs only as far as they are equal."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Media:
    """Something other than text, such as a picture, for which a run of placeholder tokens stands."""

    start: int  # the place of its first token in the input
    length: int  # how many tokens it has
    digest: int  # a hash of its content, from 0 to 2⁶³ - 1


@dataclass(frozen=True)
class ModelInput:
    """Token ids, and the media that some of them stand for. Ids alone can't tell two pictures apart."""

    ids: tuple[int, ...]
    media: tuple[Media, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, ids: tuple[int, ...]) -> Self:
        return type(self)(self.ids + ids, self.media)

    def without_last(self) -> Self:
        return type(self)(self.ids[:-1], self.media)

    @property
    def identities(self) -> tuple[int, ...]:
        """A number for each token that says what it stands for: its id, or a negative one for each piece of media."""
        numbers = self.ids
        for item in self.media:
            numbers = numbers[: item.start] + (-1 - item.digest,) * item.length + numbers[item.start + item.length :]
        return numbers[: len(self)]
