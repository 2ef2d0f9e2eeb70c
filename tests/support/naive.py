"""The reference for scoring: one episode at a time through the model's own forward, with no padding, cache or mask."""

import random
from dataclasses import replace

import torch

from lit_rl import Episode, Sample, Step, backends
from lit_rl.models.networks import Networks
from lit_rl.models.scorer import TokenScorer

CPU = torch.device("cpu")


def make_network(model, tuned, **options):
    return TokenScorer(model, backends.choose(CPU), tuned, **options)


def make_networks(*models, **options):
    return Networks(*models, backend=backends.choose(CPU), **options)


def naive_outputs(model, prompt, context):
    """The logits and the last hidden state before each token of the context."""
    if model.config.is_encoder_decoder:
        fed = torch.tensor([[model.config.decoder_start_token_id, *context[:-1]]])
        output = model(input_ids=torch.tensor([prompt]), decoder_input_ids=fed, output_hidden_states=True)
        return output.logits[0], output.decoder_hidden_states[-1][0] * model.config.d_model**-0.5
    output = model(input_ids=torch.tensor([[*prompt, *context[:-1]]]), output_hidden_states=True, use_cache=False)
    return output.logits[0, len(prompt) - 1 :], output.hidden_states[-1][0, len(prompt) - 1 :]


def naive_scores(model, episode, temperature=1.0):
    """The log-probability, the entropy and the hidden state at each of an episode's action tokens."""
    if any(step.parent is not None for step in episode.steps):  # a pass for each turn
        outputs = [naive_outputs(model, read, step.action_ids) for read, step in contexts_of(episode)]
        logits, hidden = map(torch.cat, zip(*outputs, strict=True))
    else:
        chosen = torch.tensor(episode.action_mask)
        logits, hidden = (x[chosen] for x in naive_outputs(model, episode.prompt_ids, episode.context_ids))
    policy = torch.distributions.Categorical(logits=logits / temperature)
    return policy.log_prob(torch.tensor(episode.action_ids)), policy.entropy(), hidden


def contexts_of(episode):
    """Each step, after the tokens that it read."""
    through, last = {-1: ()}, episode.prompt_ids
    for turn, step in enumerate(episode.steps):
        read = (last if step.parent is None else through[step.parent]) + step.observation_ids
        last = through[turn] = read + step.action_ids
        yield read, step


def with_random_parents(episodes, seed=0):
    """Each later turn continues the previous one, an earlier one, or none."""
    rng = random.Random(seed)

    def moved(turn, step):
        parent = rng.randrange(-1, turn)
        return (
            step if parent == turn - 1 else replace(step, parent=parent, observation_ids=(turn, *step.observation_ids))
        )

    return [
        replace(episode, steps=(episode.steps[0], *(moved(*each) for each in list(enumerate(episode.steps))[1:])))
        for episode in episodes
    ]


def naive_values(head, hidden):
    def normalised(features):
        centred = features - features.mean(dim=-1, keepdim=True)
        return centred / (centred.square().mean(dim=-1, keepdim=True) + 1e-5).sqrt()

    return normalised(normalised(hidden).tanh()) @ head.weight + head.bias


def random_episodes(vocabulary, turns=1, prompts=(7, 1, 12), group_size=3, seed=0):
    """Groups of uneven episodes. Their tokens are any at all, so pad and EOS tokens occur in the middle."""
    rng = random.Random(seed)

    def tokens(count):
        return tuple(rng.randrange(vocabulary) for _ in range(count))

    episodes = []
    for group, length in enumerate(prompts):
        prompt = tokens(length)
        for member in range(group_size):
            steps = tuple(
                Step(turn, observation_ids=tokens(rng.randrange(4) if turn else 0), action_ids=tokens(size))
                for turn in range(1 + (group + member) % turns)
                for size in [1 if member == 0 else rng.randint(2, 8)]
            )
            episodes.append(Episode(Sample(group, ""), group, "", prompt, steps, score=rng.random()))
    return episodes


def gradients(module):
    """All of a module's gradients in one vector, with zeros for those it lacks."""
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in module.parameters()])


def assert_same_gradient(actual, expected, tolerance=1e-4):
    assert expected.norm() > 0
    assert (actual - expected).norm() / expected.norm() < tolerance
