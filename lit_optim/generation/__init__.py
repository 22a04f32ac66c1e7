"""The one decoding engine."""

from lit_optim.generation.api import generate
from lit_optim.generation.cache import KVCache
from lit_optim.generation.drivers import Decoder
from lit_optim.generation.loop import Generation
from lit_optim.generation.speculation import Draft

__all__ = ["Decoder", "Draft", "Generation", "KVCache", "generate"]
