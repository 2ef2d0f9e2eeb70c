"""The scheduler turns plans into rewarded episodes. Each rank plays and rewards its share, and all get the whole."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from math import inf

from lit_rl.advantages import Credit, equal_groups
from lit_rl.data import RecordedBatch
from lit_rl.errors import LitRLError, RolloutAbandoned, require, warn
from lit_rl.models.policy_copy import PolicyCopy
from lit_rl.ranks import Ranks
from lit_rl.rollout.buffer import Buffer, Group
from lit_rl.rollout.collection import Collection
from lit_rl.rollout.dispatcher import BackgroundDispatcher, Dispatcher
from lit_rl.rollout.floor import floored_by_group
from lit_rl.rollout.plan import RolloutPlan
from lit_rl.rollout.rewarding import Due
from lit_rl.samplers import LocalSampler, RemoteSampler, Sampler
from lit_rl.samplers.turn import Turn
from lit_rl.types import Episode, Rollout, Sample

Timer = Callable[[str], AbstractContextManager]  # times a named phase of the step


class Scheduler:
    """Lasts one run. Every rank calls its methods together.

    Args:
        sampler: Draws the turns.
        policy: Returns the policy for the sampler to take its weights from.
        ranks: This process's place among all.
        poll: Called often while sampling or waiting. It may raise `RolloutAbandoned`.
        on_progress: Told the tokens sampled, the episodes finished and the episodes in all, on this rank.
    """

    def __init__(
        self,
        sampler: Sampler,
        policy: Callable[[], PolicyCopy],
        ranks: Ranks,
        poll: Callable[[], None] = lambda: None,
        on_progress: Callable[[int, int, int], None] = lambda tokens, finished, total: None,
    ) -> None:
        self.buffer = Buffer()
        self._sampler = sampler
        self._policy = policy
        self.ranks = ranks
        self._poll = poll
        self._on_progress = on_progress
        self._dispatcher: Dispatcher | None = None
        self._ahead: Sequence[RolloutPlan] = ()  # the later rollouts that are played beside the present one
        self._paused: list[Turn] = []  # their turns that the local sampler has yet to finish
        self._synced = False  # whether a remote sampler has the weights as they are now

    def rollout(self, plan: RolloutPlan, ahead: Sequence[RolloutPlan], credit: Credit, timer: Timer) -> Collection:
        """Return a training step's episodes. The rollouts `ahead` begin too, and go on after it returns.

        Groups of equal rewards give way to spare groups whose rewards vary. Spares are played in order, and no more at
        a time than are needed. An equal group that none replaces stays.
        """
        begun = {group.plan.key: group.plan for group in self.buffer}.get(plan.key)
        if begun and not begun.plays_like(plan):
            warn("A batch or its group size changed after its rollout had begun ahead, so it is sampled again.")
            self.abandon()
        self._ahead = ahead
        self._synced = False
        collection = self._floored(plan, plan.places, timer)
        collection.require_mostly_sound(len(collection.episodes))
        equal = _equal_groups(collection.episodes, credit) if plan.spares else []
        spares = range(plan.places.stop, len(plan.batch))
        while equal and spares:
            places, spares = spares[: len(equal)], spares[len(equal) :]
            extra = self._floored(plan, places, timer)
            useless = _equal_groups(extra.episodes, credit)
            replaced = len(places) - len(useless)
            collection.add(extra)
            collection.drop({*useless, *equal[:replaced]})
            equal = equal[replaced:]
        return collection

    def collect(self, plan: RolloutPlan, places: Sequence[int], timer: Timer = nullcontext) -> Collection:
        """Play and reward the prompts at these places. Return their episodes in order, the same on every rank."""
        share: Collection | Exception
        try:
            with _fewer_garbage_collections():
                share = self._collect_share(plan, places, timer)
        except (LitRLError, RolloutAbandoned) as error:
            share = error  # Every rank raises it, so that together they can still save a checkpoint.
        try:
            self._poll()  # A signal may have killed the processes behind these scores, or behind that error.
        except (LitRLError, RolloutAbandoned) as error:
            share = error
        whole = _gathered(share, self.ranks)
        whole.episodes = _with_samples(whole.episodes, plan, places)
        whole.errors = [episode.error for episode in whole.episodes if episode.error is not None]
        if whole.errors:
            warn(
                "The environment failed in an episode. If the policy had acted, the episode is forfeited and gets the "
                "lowest reward, unless the error is a lit_rl.envs.InfrastructureError or a lost connection. "
                f"train/environment_failures counts these.\n{whole.errors[0]}",
                topic="environment failure",
            )
        return whole

    def prepare_evaluation(self, version: int, timer: Timer = nullcontext) -> None:
        """Finish the rollouts ahead. Evaluation may use other weights, such as an average, and needs their room."""
        if self._ahead:
            with self.ranks.failing_together(), timer("wait"), self._sampling(self._ahead[0], version, timer):
                self._wait_for(list(self.buffer))
        self._ahead = ()
        self._synced = False

    def abandon(self) -> None:
        """Give up all that is under way, and close its environments."""
        dispatcher, self._dispatcher = self._dispatcher, None
        self._ahead = ()
        self._paused = []
        if dispatcher:
            dispatcher.stop()
        with suppress(RolloutAbandoned), self.buffer.removing(list(self.buffer)):
            pass

    def _floored(self, plan: RolloutPlan, places: range, timer: Timer) -> Collection:
        collection = self.collect(plan, places, timer)
        return replace(collection, episodes=floored_by_group(collection.episodes, plan.rewarder))

    def _collect_share(self, plan: RolloutPlan, places: Sequence[int], timer: Timer) -> Collection:
        if isinstance(plan.batch, RecordedBatch):
            with timer("reward"):
                episodes = _recorded(plan.batch, self._share(places), plan.positions)
                return plan.rewarder.reward(episodes, None, plan.state, self._poll)

        with timer("wait" if plan.overlaps else "sample"), self._sampling(plan, plan.state.global_step, timer):
            groups = self.buffer.add(plan, self._share(places))
            for later in self._ahead:
                self.buffer.add(later, self._share(later.places))
            share = self._wait_for(groups)
            for group in groups:
                if group.error:
                    raise group.error
                share.add(group.early)

        with self.buffer.removing(groups), timer("reward"):
            episodes = [group.episodes[member] for group in groups for member in sorted(group.episodes)]
            environments = groups[0].pool.environments if groups and groups[0].pool else None
            due: Due = "late" if plan.closes_early else "all"
            share.add(plan.rewarder.reward(episodes, environments, plan.state, self._poll, due))
        return share

    def _share(self, places: Sequence[int]) -> Sequence[int]:
        return places[self.ranks.rank :: self.ranks.size]

    @contextmanager
    def _sampling(self, plan: RolloutPlan, version: int, timer: Timer) -> Iterator[None]:
        """Give the sampler the policy's weights for the block, and free the trainer's device after it."""
        sampler = self._sampler
        remote = isinstance(sampler, RemoteSampler)
        try:
            if not (remote and self._synced):
                with timer("sync"):
                    sampler.update_weights(self._policy(), version)
                self._synced = True
            if isinstance(sampler, LocalSampler):
                sampler.resume(self._paused)
            if isinstance(sampler, RemoteSampler) and plan.overlaps:
                if not isinstance(self._dispatcher, BackgroundDispatcher):
                    self._dispatcher = BackgroundDispatcher(self.buffer, sampler.session(), self._poll)
            elif self._dispatcher is None:
                self._dispatcher = Dispatcher(self.buffer, sampler, self._poll)
            yield
            if isinstance(sampler, LocalSampler):
                while not sampler.can_pause:
                    self._dispatcher.advance()
                    self._poll()
                self._paused = sampler.pause()
        except BaseException:
            self.abandon()
            raise
        finally:
            sampler.release()

    def _wait_for(self, groups: list[Group]) -> Collection:
        """Let the dispatcher work until these groups are played or have failed. Return what the sampler counted."""
        dispatcher = self._dispatcher
        assert dispatcher is not None
        tokens, passes = dispatcher.tokens, dispatcher.passes
        total = sum(group.plan.group_size for group in groups)
        while any(group.under_way for group in groups):
            dispatcher.advance()
            self._poll()
            self._on_progress(dispatcher.tokens - tokens, sum(len(group.episodes) for group in groups), total)
        return Collection(tokens=dispatcher.tokens - tokens, passes=dispatcher.passes - passes)


@contextmanager
def _fewer_garbage_collections() -> Iterator[None]:
    """Playing makes many objects that last, so Python would search all of the process's several times a step."""
    usual = gc.get_threshold()
    gc.set_threshold(30 * usual[0])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _equal_groups(episodes: list[Episode], credit: Credit) -> list[int]:
    rollout = Rollout.from_episodes(episodes)
    return rollout.group_ids[equal_groups(rollout, credit)].unique().tolist()


def _recorded(batch: RecordedBatch, places: Sequence[int], positions: int | None) -> list[Episode]:
    for episode in batch.episodes:
        tokens = len(episode.prompt_ids) + episode.context_length
        require(
            tokens <= (positions or inf),
            f"The recorded episode {episode.sample.id!r} has {tokens} tokens, but the model has only {positions} "
            "positions. Remove or shorten it.",
        )
    return [episode for episode in batch.episodes if episode.group in places]


def _gathered(share: Collection | Exception, ranks: Ranks) -> Collection:
    """Join all the ranks' shares, or raise the first one's error."""
    sent = share
    if isinstance(share, Collection):  # Every rank has the batch, so its columns needn't travel.
        sent = replace(share, episodes=[replace(episode, sample=Sample(0, "")) for episode in share.episodes])
    shares = ranks.gather(sent)
    shares[ranks.rank] = share  # A copy of an error has lost its cause.
    whole = Collection()
    for share in shares:
        if isinstance(share, Exception):
            raise share
        whole.add(share)
    whole.episodes.sort(key=lambda episode: episode.group)
    return whole


def _with_samples(episodes: list[Episode], plan: RolloutPlan, places: Sequence[int]) -> list[Episode]:
    """Give gathered episodes their rows of data back."""
    if isinstance(plan.batch, RecordedBatch):
        samples = [episode.sample for episode in plan.batch.episodes if episode.group in places]
    else:
        samples = [plan.batch.samples[episode.group] for episode in episodes]
    return [replace(episode, sample=sample) for episode, sample in zip(episodes, samples, strict=True)]
