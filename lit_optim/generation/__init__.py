"""The one decoding engine."""

from lit_optim.generation.api import generate
from lit_optim.generation.cache import KVCache
from lit_optim.generation.drivers import Decoder
from lit_optim.generation.loop import Generation

__all__ = ["Decoder", "Generation", "KVCache", "generate"]
