"""The decode step as CUDA graphs: recorded once for each shape, and then replayed in one launch.

A graph holds addresses, so whatever it touches must stay where it is for the whole run: the decoder's parameters (see
sharding.lend), the cache and the step's inputs. New values are copied into them.
"""

import contextlib
import gc
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from cr3.errors import first_line

Step = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]  # cache, inputs -> hidden states

CHECKED_REPLAYS = 2  # of each graph. The second has other inputs than the recording had.
TOLERANCE = 0.05  # of the hidden states' norm. The kernels are the same, but cuBLAS may choose otherwise in a graph.


class Graphs:
    def __init__(self) -> None:
        self.recordings: dict[Hashable, Recording] = {}  # by shape
        self.chunks: list[Tensor] = []  # the memory of the cache, which all recordings share
        self.parameters: set[nn.Parameter] = set()  # those that the recordings read
        self.frozen_in: list[object] = []
        self.stream: torch.cuda.Stream | None = None
        self.given_up = False

    def follow(self, decoder: nn.Module) -> None:
        """Call this before a rollout. If the decoder is no longer what was recorded, the recordings are dropped."""
        frozen_in = what_a_graph_freezes(decoder)
        if frozen_in != self.frozen_in:
            self.recordings.clear()
            self.chunks.clear()
            self.parameters.clear()
            self.parameters.update(decoder.parameters())
            self.frozen_in = frozen_in

    def give_up(self, reason: str) -> None:
        """For the rest of the run. The rollout that is under way keeps its cache."""
        print(f"Decoding eagerly from here on, without CUDA graphs: {reason}", flush=True)
        self.given_up = True
        self.recordings.clear()
        self.chunks.clear()
        self.parameters.clear()

    def load(self, step: Step, cache: list[Tensor], inputs: Sequence[Tensor]) -> "Recording":
        """The recording for these shapes, with these values in its own tensors. It overwrites any other's cache."""
        blocks = self.room_for(cache)
        places: list[Tensor] = []
        for block in blocks:
            torch.stack(cache[len(places) : len(places) + len(block)], out=block)
            places += block.unbind()

        shape = tuple(tensor.shape for tensor in (cache[0], *inputs))
        if shape not in self.recordings:
            self.recordings[shape] = Recording(self, step, places, [torch.empty_like(tensor) for tensor in inputs])
        recording = self.recordings[shape]
        for target, source in zip(recording.inputs, inputs, strict=True):
            target.copy_(source)
        return recording

    def room_for(self, cache: list[Tensor]) -> list[Tensor]:
        """Blocks of [layers, ...] for all layers. Memory grows by a new chunk, so a shape always gets the same ones."""
        size = cache[0].numel()
        missing = len(cache) - sum(len(chunk) // size for chunk in self.chunks)
        if missing > 0:
            self.chunks.append(cache[0].new_empty(missing * size))
        blocks = []
        waiting = len(cache)
        for chunk in self.chunks:
            layers = min(len(chunk) // size, waiting)
            if layers:
                blocks.append(chunk[: layers * size].view(layers, *cache[0].shape))
            waiting -= layers
        return blocks

    def capture(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        """A graph of the function, and the tensor that each replay leaves its result in."""
        self.stream = self.stream or torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            function()  # libraries set themselves up on a stream's first use, which a capture does not allow
        torch.cuda.current_stream().wait_stream(self.stream)

        # One pool serves all graphs, in any order, since each result is used before the next replay.
        pool = next((other.graph.pool() for other in self.recordings.values() if other.graph), None)
        graph = torch.cuda.CUDAGraph()
        mode = "thread_local"  # NCCL's threads may go on calling CUDA meanwhile
        # Not `with torch.cuda.graph()`, which empties the allocator's cache each time, and stays on a failed stream.
        with no_garbage_collection(), torch.cuda.stream(self.stream):
            graph.capture_begin(pool, capture_error_mode=mode)
            try:
                result = function()
            finally:
                graph.capture_end()
        return graph, result


class Recording:
    """The step at one shape. It is captured at its first replay, when its tensors hold real values."""

    result: Tensor

    def __init__(self, graphs: Graphs, step: Step, cache: list[Tensor], inputs: list[Tensor]) -> None:
        self.graphs = graphs
        self.step = step
        self.cache = cache
        self.inputs = inputs
        self.graph: torch.cuda.CUDAGraph | None = None
        self.replays = 0

    def eager(self) -> Tensor:
        return self.step(self.cache, self.inputs)

    def replay(self) -> Tensor:
        if self.graphs.given_up:
            return self.eager()
        if self.graph is None or self.replays < CHECKED_REPLAYS:
            return self.checked_replay()
        self.graph.replay()
        return self.result

    def checked_replay(self) -> Tensor:
        """Whatever goes wrong, the result and the cache are the eager step's."""
        try:
            if self.graph is None:
                self.graph, self.result = self.graphs.capture(self.eager)
            before = [layer.clone() for layer in self.cache]
        except RuntimeError as error:  # a fault of the step itself comes again below
            is_short = isinstance(error, torch.OutOfMemoryError)
            self.graphs.give_up("memory is short" if is_short else f"a capture failed ({first_line(error)})")
            return self.eager()
        self.graph.replay()
        self.replays += 1
        for layer, saved in zip(self.cache, before, strict=True):  # a wrong graph may have written anywhere
            layer.copy_(saved)
        eager = self.eager()
        if differs(self.result, eager):
            self.graphs.give_up("a replay differs from the eager step")
        return eager


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Destroying an abandoned policy's graphs in the middle of a capture would spoil it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def differs(replayed: Tensor, eager: Tensor) -> bool:
    size = eager.float().norm()
    gap = (replayed.float() - eager.float()).norm()
    return bool(size.isfinite() & ~(gap <= TOLERANCE * size))  # a gap of NaN differs too


def what_a_graph_freezes(decoder: nn.Module) -> list[object]:
    """Addresses, and the modules' plain attributes, such as whether an adapter is switched on."""
    found: list[object] = []
    for tensor in (*decoder.parameters(), *decoder.buffers()):
        found.append((tensor.data_ptr(), tensor.dtype))
    for module in decoder.modules():
        found += [value for value in vars(module).values() if isinstance(value, bool | int | float | str)]
    return found
