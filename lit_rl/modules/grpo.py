"""Group relative policy optimisation."""

from dataclasses import dataclass
from typing import Literal

from lit_rl.advantages import Advantage, GroupNormalized
from lit_rl.errors import require
from lit_rl.modules.base import RLModule
from lit_rl.modules.settings import Arguments
from lit_rl.modules.signature import constructor


@dataclass(eq=False, kw_only=True)
class GRPOArguments(Arguments):
    """GRPO's defaults."""

    group_size: int = 8
    advantage: Advantage | None = None
    kl_coef: float = 0.0
    kl_in: Literal["loss", "reward"] = "loss"


class GRPO(RLModule):
    """Learns by comparing several episodes of each prompt, with no critic."""

    __init__ = constructor(GRPOArguments)

    def _compose(self, given: Arguments) -> None:  # type: ignore[override]
        super()._compose(given, GroupNormalized())
        advantage = self._settings.advantage
        require(not advantage.needs_values, f"{type(advantage).__name__} needs a critic, and GRPO has none. Use PPO.")
