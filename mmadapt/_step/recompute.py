"""Dropping a block's activations, and computing them again when backward needs them.

The autograd graph is that of the plain step, so gradients are summed in the same order. Unlike
``torch.utils.checkpoint``, this decides what to drop after the block has run. A block that turns
out to overwrite its input therefore keeps its activations, and comes out right.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from mmadapt import _torch
from mmadapt._engine.patch import Patch
from mmadapt._memory.heap import HeapTrimmer
from mmadapt._state.tensors import has_checksum
from mmadapt._step.blocks import BlockState, find_blocks, leaves_of, map_tensors
from mmadapt._step.repeats import Verdicts, refusal, sums_of, unrepeatable
from mmadapt._step.saved import Kept, Saved, is_ordinary, load, storage_of
from mmadapt._step.transcript import Transcript

SMALLEST_BYTES = 2**14
# A block that takes the last one's output joins its segment, which saves keeping that output.
# The segment ends once its activations are this many times what there is to save.
_SEGMENT_RATIO = 4
_PLAIN_VALUES = (type(None), bool, int, float, str, torch.Size, torch.dtype, torch.device, slice)
_ALIGNMENT = 64
_NEARLY_NONE = 0.25
# A segment with less than this cannot be why a step ran out of memory.
_SETS_THE_PEAK_BYTES = 2**20


class _Slot:
    """What autograd holds in place of a tensor that a block has saved."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.layout = _layout(tensor)
        self.content: Saved | None = Kept(tensor)
        self.version = _torch.version_of(tensor)
        self.segment: _Segment | None = None
        self.checksum: torch.Tensor | None = None


def _layout(tensor: torch.Tensor) -> tuple:
    return (tensor.shape, tensor.dtype) if is_ordinary(tensor) else ()


class _Argument:
    """A tensor that a call needs again. With no ``content``, it is the previous call's output."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.requires_grad = tensor.requires_grad
        self.content: Saved | None = None


class _Call:
    """One call of a block, with all that it takes to repeat it."""

    def __init__(self, block: nn.Module, forward: Callable[..., Any], arguments: Any) -> None:
        self.block, self.forward, self.arguments = block, forward, arguments
        self.state = BlockState(block)
        self.transcript = Transcript()
        self.slots: list[weakref.ref[_Slot]] = []

    def repeat(self, previous: Any, verdicts: Verdicts) -> Any:
        """Fill the slots that are empty, and return the block's output."""
        saved: list[torch.Tensor] = []
        loaded: dict[_Argument, torch.Tensor] = {}

        def restore(argument: _Argument) -> torch.Tensor:
            if argument.content is None:
                return previous
            if argument not in loaded:  # attention asks whether its query is its key
                tensor = argument.content.load().detach()
                loaded[argument] = tensor.requires_grad_(argument.requires_grad)
            return loaded[argument]

        def pack(tensor: torch.Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        args, kwargs = map_tensors(restore, self.arguments, _Argument)
        with (
            self.state.revisited() as is_restored,
            self.transcript.following(),
            saved_tensors_hooks(pack, saved.__getitem__),
        ):
            weights = self.state.weights_then_and_now()
            output = self.forward(*args, **kwargs)
        slots = [reference() for reference in self.slots]
        if not (
            len(saved) == len(slots)
            and all(s is None or s.layout == _layout(t) for s, t in zip(slots, saved))
            and is_restored
        ):
            raise refusal(self.block)
        # The gradients are those of the plain step if what was dropped has come back as it was.
        dropped = [(slot.checksum, tensor) for slot, tensor in zip(slots, saved) if slot]
        dropped = [(checksum, tensor) for checksum, tensor in dropped if checksum is not None]
        pairs = [weights]
        if dropped:
            checksums, tensors = zip(*dropped)
            again = sums_of(tensors)
            pairs.append((torch.stack([each.to(again.device) for each in checksums]), again))
        verdicts.add(self.block, pairs)
        for slot, tensor in zip(slots, saved):
            if slot is not None and slot.content is None:
                slot.content = Kept(tensor)
        saved.clear()
        return output


class _Segment:
    """Calls that each take the output of the one before, and are repeated together."""

    def __init__(self, saves_before: int) -> None:
        self.saves_before = saves_before
        self.calls: list[_Call] = []
        self.calls_to_repeat = 0
        self.dropped_bytes = 0
        self.kept_storages: set[int] = set()
        self._output: Callable[[], Any] = lambda: None
        self._version = 0

    def add(self, call: _Call, output: Any) -> None:
        self.calls.append(call)
        self._output = lambda: None
        if isinstance(output, torch.Tensor):
            self._output, self._version = weakref.ref(output), _torch.version_of(output)

    def leads_to(self, tensor: torch.Tensor) -> bool:
        return (
            self._output() is tensor
            and self._version == _torch.version_of(tensor)
            and self.dropped_bytes < _SEGMENT_RATIO * tensor.nbytes
        )


class Recomputation:
    """Watches the blocks' calls during one step.

    Args:
        device: Where the model is.
        keep: Stores a tensor that is not dropped, if that is not to stay on the device.

    Attributes:
        is_spent: Whether the backward pass has freed nearly all that other blocks had saved, so
            that recomputing those too would save nothing from here on.
    """

    def __init__(self, device: torch.device, keep: Callable[[torch.Tensor], Saved] = Kept) -> None:
        self.is_spent = False
        self._heap = HeapTrimmer(device)
        self._verdicts = Verdicts(device)
        self._unsummed: dict[_Slot, torch.Tensor] = {}
        self.is_suspended = False
        self._keep = keep
        self._is_inside = False
        self._saves = 0
        self._inner: set[nn.Module] = set()
        self._segment: _Segment | None = None
        self._copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @contextmanager
    def watching(self, model: nn.Module, share: float) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._heap.close)
            if torch.backends.cudnn.benchmark:
                # Each thread autotunes for itself, and autograd's might choose other kernels.
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(saved_tensors_hooks(self._save_outside_blocks, load))
            for block in find_blocks(model, share):
                if block not in unrepeatable:
                    forward = partial(self._forward, block, block.forward)
                    stack.enter_context(Patch(block, 'forward', forward))
            try:
                yield
                self._sum_dropped()
            finally:
                self._unsummed = {}
                self._segment, self.is_suspended = None, True
            self._verdicts.read()

    @_torch.disable_dynamo
    def _save_outside_blocks(self, tensor: torch.Tensor) -> Saved:
        self._saves += 1
        self._heap.check()
        return self._keep(tensor)

    def _is_in_models_own_checkpoint(self) -> bool:
        """Whether other hooks get what is saved here. Older torch has no getter for them."""
        saves = self._saves
        torch.zeros((), requires_grad=True).exp()
        return self._saves == saves

    @_torch.disable_dynamo
    def _forward(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            # Remembered, since a checkpoint of the model's own calls it again from outside.
            self._inner.add(block)
        if self.is_suspended or block in self._inner or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if _torch.is_inside_transform():
            return forward(*args, **kwargs)
        leaves = [x for x in leaves_of((args, kwargs)) if not isinstance(x, _PLAIN_VALUES)]
        takes_only_tensors = all(isinstance(x, torch.Tensor) and is_ordinary(x) for x in leaves)
        if not takes_only_tensors or self._is_in_models_own_checkpoint():
            return forward(*args, **kwargs)
        return self._record(
            block, forward, (args, kwargs), list({id(x): x for x in leaves}.values())
        )

    def _record(self, block: nn.Module, forward: Any, given: Any, inputs: list[Any]) -> Any:
        self._sum_dropped()
        segment, self._segment = self._segment, None
        # An input that is stored elsewhere costs the device nothing, so each block stands alone.
        may_join = self._keep is Kept and len(inputs) == 1
        if segment is not None and may_join and segment.leads_to(inputs[0]):
            outside = []
        else:
            segment, outside = _Segment(self._saves), inputs
        arguments = {id(tensor): _Argument(tensor) for tensor in inputs}
        call = _Call(block, forward, map_tensors(lambda tensor: arguments[id(tensor)], given))
        versions = list(map(_torch.version_of, inputs))
        slots: list[_Slot] = []

        def pack(tensor: torch.Tensor) -> _Slot:
            slots.append(_Slot(tensor))
            return slots[-1]

        try:
            with self._inside(), call.transcript.following(), saved_tensors_hooks(pack, self._load):
                output = forward(*given[0], **given[1])
            call.transcript.is_complete = True
            call.slots = [weakref.ref(slot) for slot in slots]
            saved = {slot: slot.content.tensor for slot in slots}  # type: ignore[union-attr]
        finally:
            slots.clear()  # the graph holds this function's hooks for as long as it lives
        written = {
            storage_of(tensor)
            for tensor, version in zip(inputs, versions)
            if _torch.version_of(tensor) != version
        }
        # Dropping a buffer frees nothing, and a later call of the block may have changed it.
        buffers = filter(is_ordinary, block.buffers())
        segment.kept_storages |= set(map(storage_of, (*outside, *buffers)))
        if written & segment.kept_storages or call.transcript.problem:
            if next(block.children(), None) is not None:
                unrepeatable.add(block)
        elif call.state.may_be_revisited(self._verdicts.may_wait_after_call(block)) and self._drop(
            segment, saved, outside, arguments
        ):
            self._unsummed = {slot: t for slot, t in saved.items() if slot.content is None}
            tensors = (each for each in leaves_of(output) if isinstance(each, torch.Tensor))
            self._sum_dropped(but={*map(storage_of, filter(is_ordinary, tensors))})
            segment.add(call, output)
            if any(slot.content is None for slot in saved):
                segment.calls_to_repeat = len(segment.calls)
            self._segment = segment
        for slot, tensor in saved.items():
            if slot.content is not None and slot.version == _torch.version_of(tensor):
                slot.content = self._keep(tensor)
        return output

    def _sum_dropped(self, but: Collection[int] = ()) -> None:
        """An output waits for the next block, as the model may write to it through ``.data``."""
        ready = [slot for slot, tensor in self._unsummed.items() if storage_of(tensor) not in but]
        for slot, checksum in zip(ready, sums_of([self._unsummed.pop(slot) for slot in ready])):
            slot.checksum = checksum

    def _drop(
        self,
        segment: _Segment,
        saved: dict[_Slot, torch.Tensor],
        outside: list[torch.Tensor],
        arguments: dict[int, _Argument],
    ) -> bool:
        """Empty the slots of the activations and keep the inputs, if that saves memory."""
        storages = {slot: storage_of(t) for slot, t in saved.items() if is_ordinary(t)}
        dropped = {
            slot: storage
            for slot, storage in storages.items()
            if storage not in segment.kept_storages
            and saved[slot].nbytes >= SMALLEST_BYTES
            and has_checksum(saved[slot])
            and not _torch.is_parameter_or_its_view(saved[slot])
            and slot.version == _torch.version_of(saved[slot])
        }
        dropped_bytes = sum({key: saved[slot].nbytes for slot, key in dropped.items()}.values())
        # Autograd forbids later writes to an input that it has saved. Any other needs a copy.
        exposed = {id(t): t for t in outside if storage_of(t) not in storages.values()}
        if exposed and dropped_bytes <= sum(tensor.nbytes for tensor in exposed.values()):
            return False
        for tensor in outside:
            keep = self._keep_copy if id(tensor) in exposed else self._keep
            arguments[id(tensor)].content = keep(tensor)
        for slot in dropped:
            slot.content, slot.segment = None, segment
        segment.dropped_bytes += dropped_bytes
        return True

    def _keep_copy(self, tensor: torch.Tensor) -> Saved:
        """One copy for all blocks that take the tensor, as layers take a positional encoding."""
        copy = self._copies.get(id(tensor))
        if copy is None or not copy.is_of(tensor):
            copy = self._copies[id(tensor)] = _Copy(tensor, self._keep)
        return copy

    @contextmanager
    def _inside(self) -> Iterator[None]:
        was_inside, self._is_inside = self._is_inside, True
        try:
            yield
        finally:
            self._is_inside = was_inside

    @_torch.disable_dynamo
    def _load(self, slot: _Slot) -> torch.Tensor:
        if slot.content is None and slot.segment is not None:
            self._sum_dropped()
            self._segment, output = None, None
            is_late = slot.segment.saves_before <= _NEARLY_NONE * self._saves
            self.is_spent |= is_late and slot.segment.dropped_bytes >= _SETS_THE_PEAK_BYTES
            with self._inside(), torch.enable_grad():
                for call in slot.segment.calls[: slot.segment.calls_to_repeat]:
                    self._heap.check()
                    output = call.repeat(output, self._verdicts)
        assert slot.content is not None
        self._heap.check()
        return slot.content.load()


class _Copy:
    """A copy with the same strides and alignment, since both choose among kernels."""

    def __init__(self, tensor: torch.Tensor, keep: Callable[[torch.Tensor], Saved]) -> None:
        self._source, self._version = weakref.ref(tensor), _torch.version_of(tensor)
        offset = int(tensor.storage_offset())
        lead = offset % _ALIGNMENT
        span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))
        flat = tensor.detach().as_strided((lead + span,), (1,), offset - lead).clone()
        self.load = keep(flat.as_strided(tensor.shape, tensor.stride(), lead)).load

    def is_of(self, tensor: torch.Tensor) -> bool:
        return self._source() is tensor and self._version == _torch.version_of(tensor)
