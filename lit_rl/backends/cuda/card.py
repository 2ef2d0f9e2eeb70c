"""What a GPU can do, and the tiles of flex_attention that suit it."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

MOST_SPLITS = 32
FP32_BYTES = 2**16  # of shared memory for products in fp32, whose registers spill in any larger tiles
PROGRAMS_A_PROCESSOR = 64  # for a decoding step's attention, beyond which more splits only add partial results


@dataclass(frozen=True)
class Card:
    """A GPU's limits. The defaults are an H100's, and stand for a CPU in the tests."""

    capability: tuple[int, int] = (9, 0)  # its compute capability
    processors: int = 132  # its streaming multiprocessors
    shared_bytes: int = 232_448  # the most shared memory that a kernel may take

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls()
        card = torch.cuda.get_device_properties(device)
        shared_bytes = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)  # only NVIDIA's
        return cls((card.major, card.minor), card.multi_processor_count, shared_bytes)

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton uses the card's tensor cores, which it doesn't before Ampere."""
        return self.capability >= (8, 0)

    def groups_products(self, dtype: torch.dtype) -> bool:
        """Return whether `grouped_mm` is one kernel. Otherwise it loops over the experts, and waits for the host."""
        return self.capability[0] in (9, 10) and dtype == torch.bfloat16

    def tiles(self, query: Tensor) -> Any:
        """Return flex's options for many queries. Torch tunes its own for large cards, and they overflow on others."""
        rows = self._rows(query)
        squares = {f"bwd_BLOCK_{side}": 32 if rows >= 190 else 16 for side in ("M1", "N1", "M2", "N2")}
        backward = squares | {"bwd_num_stages": 1, "bwd_num_warps": 8}
        if rows >= 320 and query.element_size() == 2 and query.shape[-1] <= 256:
            # Before Hopper, torch's backward for the largest heads spills up to 11 KB of registers.
            return backward if self.capability < (9, 0) and query.shape[-1] > 192 else {}
        queries, keys, stages = (64, 32, 2) if rows >= 190 else (32, 16, 1) if rows >= 96 else (16, 16, 1)
        forward = {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, "fwd_num_stages": stages}
        return forward | {"fwd_num_warps": 4 if rows > 32 else 8} | backward

    def decoding_queries(self, query: Tensor) -> int:
        """Return the most queries in a tile of flex's decoding kernel, beyond which it spills registers."""
        return 64 if self._rows(query) >= 320 else 32 if self._rows(query) >= 190 else 16

    def decoding_tiles(self, query: Tensor) -> Any:
        """Return the options for flex's decoding kernel, whose own 2 warps spill registers and prefetch nothing."""
        rows = self._rows(query)
        keys, stages = (64, 2) if rows >= 320 else (32, 2) if rows >= 190 else (16, 1)
        return {"BLOCK_N": keys, "num_stages": stages, "num_warps": 4}

    def splits(self, rows: int, heads: int) -> int:
        """Return the number of parts for a row's keys, so that a long row that runs alone still fills the card.

        Torch would count idle rows as work, and split none.
        """
        alone = self.processors // heads
        together = PROGRAMS_A_PROCESSOR * self.processors // (rows * heads)
        return max(1, min(MOST_SPLITS, alone, together))

    def _rows(self, query: Tensor) -> int:
        """Count the head's vectors that shared memory holds. Without tensor cores, products take them in fp32."""
        halves = self.has_tensor_cores and query.element_size() == 2
        numbers = self.shared_bytes // 2 if halves else min(self.shared_bytes, FP32_BYTES) // 4
        return numbers >> (query.shape[-1] - 1).bit_length()
