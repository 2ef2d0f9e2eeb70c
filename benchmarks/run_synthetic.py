"""GRPO with a KL term on a random Llama and random prompts, of the sizes that the job names."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.measure import Job
from benchmarks.run_lit_rl import run
from benchmarks.workloads import varied
from lit_rl import GRPO, Sampling
from lit_rl.backends.hardware import default_precision


def main():
    job = Job()
    settings = job.settings
    settings["precision"], words, width = default_precision(), settings["vocabulary"], settings["width"]
    core = Tokenizer(models.WordLevel({str(word): word for word in range(words)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # Without a stop token, every completion has the full length.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="1" if settings.get("stops") else None)
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=settings["layers"],
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    prompts = torch.randint(2, words, (10 * settings["prompts"], settings["prompt_tokens"])).tolist()
    module = GRPO(
        LlamaForCausalLM(config),
        tokenizer=tokenizer,
        rewards=varied,
        group_size=settings["group_size"],
        sampling=Sampling(max_new_tokens=settings["new_tokens"]),
        kl_coef=0.04,
        cache_gb=settings["cache_gb"],
    )
    run(job, module, [" ".join(map(str, prompt)) for prompt in prompts], settings["prompts"])


if __name__ == "__main__":
    main()
