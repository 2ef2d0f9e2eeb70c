"""Draws pictures of shapes to count, for configs/images.yaml. Run `python examples/draw_shapes.py [folder]`.

It writes train.jsonl, val.jsonl and swapped.jsonl. The last has val's questions and answers, each with another row's
picture, so a policy that really looks at its picture does no better than chance on it.
"""

import json
import random
import sys
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 256  # pixels
CELL = 64  # Each shape has a cell of its own, so none hides another.
COLOURS = ("red", "green", "blue")


def draw(numbers, path):
    """Save a picture of circles, and return a row that asks how many have one colour."""
    asked, other = numbers.sample(COLOURS, 2)
    count = numbers.randint(1, 4)
    colours = [asked] * count + [other] * numbers.randint(0, 3)
    cells = numbers.sample(list(product(range(0, SIDE, CELL), repeat=2)), len(colours))
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    for colour, (left, top) in zip(colours, cells, strict=True):
        centre = [edge + CELL / 2 + numbers.uniform(-6, 6) for edge in (left, top)]
        ImageDraw.Draw(picture).circle(centre, numbers.uniform(16, 24), fill=colour)
    picture.save(path)
    question = f"How many {asked} circles are there? Give a very brief answer."
    return {"prompt": [{"role": "user", "content": question}], "image": path.name, "answer": str(count)}


def draw_rows(folder, split, count):
    folder.mkdir(parents=True, exist_ok=True)
    numbers = random.Random(split)
    return [draw(numbers, folder / f"{split}-{place}.png") for place in range(count)]


def write_task(folder="runs/shapes"):
    folder = Path(folder)
    train, val = draw_rows(folder, "train", 512), draw_rows(folder, "val", 128)
    swapped = [row | {"image": val[place - 1]["image"]} for place, row in enumerate(val)]
    for name, rows in {"train": train, "val": val, "swapped": swapped}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    print(f"Drew {len(train) + len(val)} pictures in {folder}.")


if __name__ == "__main__":
    write_task(*sys.argv[1:])
