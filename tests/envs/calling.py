"""A pool's calls, waited for."""


def wait_for(pool):
    answers = {}
    while pool.busy:
        answers |= pool.answers(wait=True)
    return dict(sorted(answers.items()))


def reset(pool, requests):
    pool.open(requests)
    return list(wait_for(pool).values())


def step(pool, steps):
    for place, each in steps.items():
        pool.step(place, each)
    return wait_for(pool)
