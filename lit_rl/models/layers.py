"""What a model's layers keep while decoding, as its config tells."""

from typing import Any, NamedTuple

from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin


class Heads(NamedTuple):
    """How many heads an attention layer has for queries and for keys, and how large a key and a value are."""

    queries: int
    keys: int
    key_size: int
    value_size: int

    @property
    def cached_numbers(self) -> int:
        return self.keys * (self.key_size + self.value_size)


def caching_layers(config: Any) -> dict[int, Any]:
    """Return transformers' cache for each layer that has keys and values of its own, by the layer's index."""
    layers = enumerate(DynamicCache(config=config).layers)
    return {index: layer for index, layer in layers if isinstance(layer, CacheLayerMixin)}


def has_states(config: Any) -> bool:
    """Return whether some layers are recurrent or convolutions, and so keep a state in place of keys and values."""
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in DynamicCache(config=config).layers)


def attention_heads(config: Any) -> list[Heads]:
    """Return the heads of each layer that has keys and values of its own."""

    def heads(layer: Any) -> Heads:
        queries = getattr(layer, "num_attention_heads", 1)
        key = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None) or layer.hidden_size // queries
        keys = getattr(layer, "num_key_value_heads", None) or queries
        return Heads(queries, keys, key, getattr(layer, "v_head_dim", None) or key)

    layers = config.get_text_config(decoder=True).per_layer_config
    return [heads(layers[index]) for index in caching_layers(config)]


def cached_bytes(config: Any, itemsize: int) -> int:
    """Return the size of one token's keys and values, over all layers."""
    return itemsize * sum(heads.cached_numbers for heads in attention_heads(config))
