"""All that a model remembers between steps, in tensors that are allocated once."""

from collections.abc import Callable, Hashable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_optim.generation.prompts import Prompts
from lit_optim.hardware.kernels import attend_from_one_token


class KVCache:
    """A model reads `positions` and `context`, and calls `attend`, `append` and `once`.

    Rows leave and change places as they finish, so a model keeps nothing else about them.

    Attributes:
        positions: `(rows, new tokens)`, counted from each row's own first token.
        context: The tensors that were given to `generate`, with the rows that are left.
        mask: `(rows, 1, new tokens, keys)`, True to attend. None if plain causal attention will do.
    """

    positions: Tensor
    mask: Tensor | None

    def __init__(self, prompts: Prompts, steps: int, limit: int | None, fixed: bool) -> None:
        """With `fixed`, steps read a window that reaches past what has been written."""
        self.context = {name: value.clone() for name, value in prompts.context.items()}
        self.pads, self.ragged = prompts.pads.clone(), prompts.ragged
        self.capacity = prompts.tokens.shape[1] + steps
        self.length = 0
        self.start: int | Tensor = 0
        self.columns = self.pads[:0]
        self._limit, self._fixed = limit, fixed
        self._start_on_device = self.pads.new_zeros(())
        self._layers: dict[Hashable, list[Tensor]] = {}
        self._constants: dict[Hashable, list[Tensor]] = {}

    def attend(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Causal attention over `(rows, heads, new tokens, dim)` and all earlier tokens.

        There may be fewer key and value heads than query heads.
        """
        key, value = self.append(layer, key, value)
        if query.shape[2] == 1:
            return attend_from_one_token(query, key, value, self.mask)
        grouped = bool(query.shape[1] != key.shape[1])
        return F.scaled_dot_product_attention(
            query, key, value, self.mask, is_causal=self.mask is None, enable_gqa=grouped
        )

    def append(self, layer: Hashable, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new keys and values. Returns all of them, for attention under `mask`."""
        keys, values = self._storage(layer, key, value)
        keys.index_copy_(2, self._slots, key.to(keys.dtype))
        values.index_copy_(2, self._slots, value)
        width = self.columns.shape[0]
        return keys[:, :, :width], values[:, :, :width]

    def earlier(self, layer: Hashable) -> list[Tensor]:
        """The keys and values from before this step, for a model that attends elsewhere."""
        return [stored[:, :, : self.start].contiguous() for stored in self._layers[layer]]

    def once(self, name: Hashable, compute: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """Tensors with a row for each prompt, such as cross-attention's keys and values."""
        if name not in self._constants:
            layout = torch.contiguous_format
            self._constants[name] = [x.clone(memory_format=layout) for x in compute()]
        return tuple(self._constants[name])

    # The rest is for the engine.

    def advance(self, count: int, window: int | None = None) -> None:
        """Make room for `count` tokens. With a `window`, shapes and addresses stay as they were."""
        self.start = self.length if window is None else self._start_on_device.fill_(self.length)
        self.length += count
        width = self.length if window is None else min(window, self.capacity - 1)
        if width != len(self.columns):
            self.columns = torch.arange(width, device=self.pads.device)

    def locate(self, count: int) -> None:
        """The part of `advance` that runs on the device, inside a compiled or replayed step."""
        self._slots = torch.arange(count, device=self.pads.device) + self.start
        # Finished rows that are still in the batch may run past the model's last position.
        self.positions = (self._slots - self.pads[:, None]).clamp(
            0, self._limit and self._limit - 1
        )
        if isinstance(self.start, int) and not self.ragged and (count == 1 or self.start == 0):
            self.mask = None
        else:  # padding attends to itself, so that no row of the mask is empty
            slots = self._slots[:, None]
            first = torch.minimum(self.pads[:, None, None, None], slots)
            self.mask = (self.columns >= first) & (self.columns <= slots)

    def absorb(self, part: "KVCache", rows: slice) -> None:
        """Take over a cache in which some of the rows were prefilled, with less padding."""
        first = self.length - part.length
        for layer, pair in part._layers.items():
            for kept, new in zip(self._storage(layer, *pair), pair, strict=True):
                kept[rows, :, :first] = 0
                kept[rows, :, first : self.length] = new
        for name, tensors in part._constants.items():
            if name not in self._constants:
                self._constants[name] = [x.new_empty(len(self.pads), *x.shape[1:]) for x in tensors]
            for kept, new in zip(self._constants[name], tensors, strict=True):
                kept[rows] = new

    @property
    def has_constants(self) -> bool:
        return bool(self._constants)

    def start_with(self, common: "KVCache") -> None:
        """Fill as many columns as one row's cache has, from it. Padding pushes its end out."""
        self.advance(common.length)
        sources = (self.columns - self.pads[:, None]).clamp(min=0)
        for layer, pair in common._layers.items():
            for kept, new in zip(self._storage(layer, *pair), pair, strict=True):
                kept[:, :, : self.length] = new[0][:, sources].transpose(0, 1)

    def repeat(self, times: int) -> None:
        self._replace(lambda tensor: tensor.repeat_interleave(times, 0))

    def keep(self, wanted: Tensor) -> Tensor:
        """Drop the other rows, by moving the last rows into the gaps. Returns the new order."""
        count = int(wanted.sum())
        gaps, movers = (~wanted[:count]).nonzero()[:, 0], wanted[count:].nonzero()[:, 0] + count
        order = torch.arange(count, device=wanted.device).index_copy_(0, gaps, movers)
        if len(gaps):
            written = [x[:, :, : self.length] for pair in self._layers.values() for x in pair]
            for tensor in (*written, *self._per_row()):
                tensor.index_copy_(0, gaps, tensor.index_select(0, movers))
        self._replace(lambda tensor: tensor[:count].data)
        return order

    def varying_axes(self) -> Iterator[tuple[Tensor, list[int]]]:
        """The rows, and the axis that is most likely a length."""
        stored = [x for pair in self._layers.values() for x in pair]
        for x in (*stored, self.columns, *self._per_row()):
            yield x, sorted({0, x.ndim // 2})

    def _storage(self, layer: Hashable, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer not in self._layers:
            allocate = value.new_zeros if self._fixed else value.new_empty
            shapes = [(len(self.pads), x.shape[1], self.capacity, x.shape[3]) for x in (key, value)]
            self._layers[layer] = [allocate(shape) for shape in shapes]
        return self._layers[layer]

    def _per_row(self) -> list[Tensor]:
        constants = [x for tensors in self._constants.values() for x in tensors]
        return [self.pads, *self.context.values(), *constants]

    def _replace(self, change: Callable[[Tensor], Tensor]) -> None:
        self.pads = change(self.pads)
        self.context = {name: change(value) for name, value in self.context.items()}
        for tensors in (*self._layers.values(), *self._constants.values()):
            tensors[:] = map(change, tensors)
