"""An agent written with the `openai` client, trained as it is. Run `python examples/agent.py [policy]`.

It asks for a sum, has a second conversation reduce the reply to a number, and goes back once if that is wrong.
"""

import re
import sys

import lightning as L
from openai import OpenAI

from lit_rl import GRPO, RLDataModule, Sampling
from lit_rl.envs import Agent


def solve(row, base_url, api_key):
    def ask(messages):
        return client.chat.completions.create(model="policy", messages=messages).choices[0].message

    messages = [{"role": "user", "content": row["question"]}]
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for reward in (1.0, 0.5):
            reply = ask(messages)
            answer = ask([{"role": "user", "content": f"{reply.content}\n\nWhat is the result? Give just the number."}])
            if re.findall(r"\d+", answer.content)[-1:] == [str(row["answer"])]:
                return reward
            messages += [reply, {"role": "user", "content": "That is wrong. Try again."}]
    return 0.0


def main(policy="HuggingFaceTB/SmolLM2-135M-Instruct"):
    rows = [{"question": f"What is {a} + {b}?", "answer": a + b} for a in range(2, 20) for b in range(2, 20)]
    model = GRPO(policy, environment=Agent(solve), group_size=4, lr=1e-5, sampling=Sampling(max_new_tokens=16))
    L.Trainer(max_steps=3, enable_checkpointing=False).fit(model, RLDataModule(train=rows, batch_size=2))


if __name__ == "__main__":
    main(*sys.argv[1:2])
