import json
import sys

import pytest

from tests.support.processes import python

MEASURE = """
import resource
from lit_rl import RLDataModule
from tests.support.tiny import make_tokenizer

data = RLDataModule(PATH, tokenizer=make_tokenizer(), max_prompt_tokens=512, as_chat=True, batch_size=4)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(len(data.train_dataloader()), len(next(iter(data.train_dataloader()))))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's kilobytes")
def test_a_million_prompts_add_under_a_gigabyte(tmp_path):
    path = tmp_path / "million.jsonl"
    with path.open("w") as file:
        file.writelines(json.dumps({"prompt": f"Add {n} and 7. " * 12, "answer": n + 7}) + "\n" for n in range(10**6))
    done = python("-c", MEASURE.replace("PATH", repr(str(path))))
    batches, prompts, kilobytes = map(int, done.stdout.split())
    assert (batches, prompts) == (250_000, 4)
    assert kilobytes < 10**6
