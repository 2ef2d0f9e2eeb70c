"""A policy with random weights, and random prompts. They cost what real ones do, and need no network."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils.logging import disable_progress_bar


def save_policy(folder, config, stops=False):
    """Write a Hugging Face folder in which each number is a word. Unless it `stops`, completions have full length."""
    core = Tokenizer(models.WordLevel({str(word): word for word in range(config.vocab_size)}, unk_token="0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    # TRL needs a stop token. A new word lies beyond the model's vocabulary, where it is never drawn.
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="1" if stops else "end").save_pretrained(folder)
    torch.manual_seed(0)
    disable_progress_bar()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a GPU draws the weights much sooner
        model = AutoModelForCausalLM.from_config(config)
    model.cpu().save_pretrained(folder)
    torch.cuda.empty_cache()  # the jobs size themselves by the memory that is free


def random_rows(config, count, tokens):
    prompts = torch.randint(2, config.vocab_size, (count, tokens), generator=torch.Generator().manual_seed(0))
    return [{"prompt": " ".join(map(str, prompt))} for prompt in prompts.tolist()]
