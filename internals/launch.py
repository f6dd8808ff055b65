"""How the ranks find each other, and how they end together."""

import contextlib
import datetime
import os
import sys
import threading
import time
import uuid
from collections.abc import Iterator

import torch
import torch.distributed as dist

from internals import signals
from internals.collectives import meet
from internals.driver import has_gpu

TIMEOUT = datetime.timedelta(hours=2)  # ranks wait this long for rank 0 to check the data or write the model
HAND_OVER = datetime.timedelta(seconds=10)  # a failed rank waits this long for a killed one, which never answers


@contextlib.contextmanager
def ranks() -> Iterator[torch.device]:
    """Join the other ranks, if torchrun started any, and yield this rank's device. An error on one ends them all."""
    device = choose_device()
    store: dist.Store = dist.HashStore()
    me = 0
    count = int(os.environ.get("WORLD_SIZE", 1))
    if count > 1:
        store, me, count = next(dist.rendezvous("env://", timeout=TIMEOUT))
    store = dist.PrefixStore(agree_on_attempt(store, me, count), store)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=me, world_size=count, timeout=TIMEOUT)

    with signals.handlers_restored():
        if count == 1:
            try:
                yield device
            finally:
                dist.destroy_process_group()
            return
        with errors_shared(store, me, count):
            yield device
            meet("the end of the run")
        time.sleep(0.2)  # gloo's threads free its tensors later, and abort if Python is already exiting
        dist.destroy_process_group()


def choose_device() -> torch.device:
    if not has_gpu():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if device.index >= torch.cuda.device_count():
        raise OSError(f"more ranks than GPUs: use --nproc-per-node {torch.cuda.device_count()}")
    torch.cuda.set_device(device)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it builds and keeps a plan for each shape, and ours rarely repeat
    return device


def agree_on_attempt(store: dist.Store, me: int, count: int) -> str:
    """A name that is new for each start. After a restart, torchrun's store still holds the dead ranks' addresses."""
    if me == 0:
        attempt = uuid.uuid4().hex
        store.set("attempt", attempt)
        store.wait([f"{attempt}/{other}" for other in range(1, count)])
        store.set(f"{attempt}/go", "")
        return attempt
    is_new: dict[str, bool] = {}
    while True:
        attempt = store.get("attempt").decode()
        if attempt not in is_new:
            is_new[attempt] = store.add(f"{attempt}/{me}", 1) == 1
        if is_new[attempt] and store.check([f"{attempt}/go"]):
            return attempt
        time.sleep(0.05)


@contextlib.contextmanager
def errors_shared(store: dist.Store, me: int, count: int) -> Iterator[None]:
    """The first error on any rank goes into the store, and the other ranks print it and exit."""
    done = threading.Event()

    def wait_until_all_have_heard() -> None:
        """A rank that left sooner would take the store with it, or have torchrun kill the others unheard."""
        store.set(f"heard/{me}", "")
        store.wait([f"heard/{other}" for other in range(count)], HAND_OVER)

    def watch() -> None:  # a thread, because the main one may be stuck in a collective that the failed rank never joins
        with contextlib.suppress(dist.DistError):
            while not done.wait(0.2):
                if store.check(["error"]):
                    print(f"\nrank {me} stops: {store.get('error').decode()}", file=sys.stderr, flush=True)
                    with contextlib.suppress(dist.DistError):
                        wait_until_all_have_heard()
                    time.sleep(0.2)  # the failed rank prints its traceback meanwhile
                    os._exit(1)

    def stop_watching() -> None:
        done.set()
        watcher.join()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except BaseException as error:
        stop_watching()
        with contextlib.suppress(dist.DistError):
            store.compare_set("error", "", f"rank {me} failed with {type(error).__name__}: {str(error)[:2000]}")
            wait_until_all_have_heard()
        raise
    stop_watching()
