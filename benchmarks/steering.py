"""What `Curriculum` and `Hints` cost on large data: `python -m benchmarks.steering`. No model runs."""

import argparse
import time

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_rl import Episode, RLDataModule, Sample
from lit_rl.callbacks import Curriculum, Hints
from lit_rl.data.steering import SteeredOrder

PROMPTS, GROUP, STEPS = 64, 8, 50


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10**6)
    count = parser.parse_args(arguments).rows
    core = Tokenizer(models.WordLevel({"a": 0, "end": 1}, unk_token="a"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    rows = [{"prompt": f"Double {row}.", "level": row % 10, "solution": f"It is {2 * row}."} for row in range(count)]
    data = RLDataModule(rows, batch_size=PROMPTS, tokenizer=PreTrainedTokenizerFast(tokenizer_object=core))
    fixed = data.train_dataloader().order

    start = time.process_time()
    order = SteeredOrder(fixed, [Curriculum(by="level"), Hints("solution")], data.splits("train"), PROMPTS, seed=0)
    seconds = {"starting": time.process_time() - start, "drawing": 0.0, "learning": 0.0}
    for step in range(STEPS):
        start = time.process_time()
        draws = order.next(step)
        seconds["drawing"] += (time.process_time() - start) / STEPS
        episodes = [
            Episode(Sample(draw.row, ""), place, "", (), score=float(member < draw.row % 10))
            for place, draw in enumerate(draws)
            for member in range(GROUP)
        ]
        start = time.process_time()
        order.observe(step, episodes)
        seconds["learning"] += (time.process_time() - start) / STEPS
    print(f"{count:,} rows: " + ", ".join(f"{name} {1000 * value:,.1f} ms" for name, value in seconds.items()))


if __name__ == "__main__":
    main()
