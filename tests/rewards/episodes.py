from tests.support.judging import judge, make_episodes, scores_of  # noqa: F401
