"""What a model reads. Work may be shared between two inputs only as far as they are equal."""

from dataclasses import dataclass, field, replace
from typing import Self

from lit_rl.types.picture import Picture


@dataclass(frozen=True)
class Media:
    """The run of tokens that stands for a picture: all that the processor expands it to, with any markers.

    Inside the run, the model's image tokens take the tower's features in order. Outside one, they are ordinary tokens.
    """

    start: int  # the place of its first token in the input
    length: int  # how many tokens it has
    digest: int  # a hash of its content, from 0 to 2⁶³ - 1
    picture: Picture | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ModelInput:
    """Token ids, and the media that some of them stand for. Ids alone can't tell two pictures apart."""

    ids: tuple[int, ...]
    media: tuple[Media, ...] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "ModelInput") -> Self:
        moved = (replace(item, start=len(self) + item.start) for item in other.media)
        return type(self)(self.ids + other.ids, (*self.media, *moved))

    def followed_by(self, ids: tuple[int, ...]) -> Self:
        return type(self)(self.ids + ids, self.media)

    def without_last(self) -> Self:
        return type(self)(self.ids[:-1], self.media)

    def between(self, start: int, stop: int | None = None) -> Self:
        """Return the tokens of a slice, with the media that begin in it. It should not part a picture's tokens."""
        places = range(len(self))[start:stop]
        media = (replace(item, start=item.start - places.start) for item in self.media if item.start in places)
        return type(self)(self.ids[start:stop], tuple(media))

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(item.picture for item in self.media if item.picture)

    @property
    def identities(self) -> tuple[int, ...]:
        """A number for each token that says what it stands for: its id, or a negative one for each piece of media."""
        numbers = self.ids
        for item in self.media:
            numbers = numbers[: item.start] + (-1 - item.digest,) * item.length + numbers[item.start + item.length :]
        return numbers[: len(self)]
