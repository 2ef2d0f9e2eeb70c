"""What a model's layers keep while decoding, as its config tells."""

from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin


def caching_layers(config: Any) -> dict[int, Any]:
    """transformers' cache of each layer that has keys and values of its own, by the layer's index."""
    layers = enumerate(DynamicCache(config=config).layers)
    return {index: layer for index, layer in layers if isinstance(layer, CacheLayerMixin)}


def has_states(config: Any) -> bool:
    """Whether some layers are recurrent or convolutions, and so keep a state in place of keys and values."""
    return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in DynamicCache(config=config).layers)


def cached_bytes(config: Any, itemsize: int) -> int:
    """The size of one token's keys and values, over all layers."""

    def numbers(layer: Any) -> int:
        heads = getattr(layer, "num_attention_heads", 1)
        key = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None) or layer.hidden_size // heads
        value = getattr(layer, "v_head_dim", None) or key
        return (getattr(layer, "num_key_value_heads", None) or heads) * (key + value)

    layers = config.get_text_config(decoder=True).per_layer_config
    return itemsize * sum(numbers(layers[index]) for index in caching_layers(config))
