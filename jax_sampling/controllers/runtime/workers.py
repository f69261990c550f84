"""Threads for calls that may be slow, or never return."""

import collections
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

_log = logging.getLogger("jax_sampling.controllers")

_IDLE_SECONDS = 10.0
_STALL_SECONDS = 0.002


class Call:
    """A function running on a worker, with its result or its error once `done`."""

    def __init__(self, function: Callable[[], Any], after: "Call | None") -> None:
        self.function: Callable[[], Any] | None = function
        self.after = after
        self.started = time.monotonic()
        self.ended: float | None = None
        self.result: Any = None
        self.error: str | None = None

    @property
    def done(self) -> bool:
        return self.ended is not None

    @property
    def seconds(self) -> float:
        return (self.ended or time.monotonic()) - self.started


class Workers:
    """A pool that grows while calls are left waiting, so that a slow or hung call starves no other.

    Waking a thread costs ten times a usual grammar mask. So one worker starts on the queue alone, and a
    supervisor doubles their number for as long as the queue is not empty. The threads are daemons:
    `concurrent.futures` joins its own at exit, and one hung call would keep the process alive.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._calls: collections.deque[Call] = collections.deque()
        self._followers: dict[Call, list[Call]] = {}
        self._supervising = False
        self._num_awake = 0
        self._supervisors, self._workers = _Threads(self._supervise), _Threads(self._drain)

    def submit(self, function: Callable[[], Any], after: Call | None = None) -> Call:
        """Starts the function, or with `after`, as soon as that call has returned."""
        call = Call(function, after)
        with self._lock:
            if after is not None and not after.done:
                self._followers.setdefault(after, []).append(call)
            else:
                self._enqueue(call)
        return call

    def wait(self, condition: Callable[[], bool], seconds: float) -> None:
        """Returns when the condition, which depends on calls having ended, holds or the time is up."""
        with self._lock:
            self._progress.wait_for(condition, max(seconds, 0))

    def _enqueue(self, call: Call) -> None:
        call.started, call.after = time.monotonic(), None
        self._calls.append(call)
        if not (self._supervising and self._num_awake):
            self._wake_workers(1)
        if not self._supervising:
            self._supervising = True
            self._supervisors.wake_one()

    def _wake_workers(self, count: int) -> None:
        self._num_awake += count
        for _ in range(count):
            self._workers.wake_one()

    def _supervise(self) -> None:
        while True:
            time.sleep(_STALL_SECONDS)
            with self._lock:
                if not self._calls:
                    self._supervising = False
                    return
                self._wake_workers(min(len(self._calls), self._num_awake))

    def _drain(self) -> None:
        while call := self._next_call():
            function, call.function = call.function, None
            assert function is not None
            try:
                call.result = function()
            except BaseException as error:  # Even sys.exit() in a controller ends its own sequence alone.
                call.error = f"{type(error).__name__}: {error}"
                _log.info("a controller raised", exc_info=True)
            with self._lock:
                call.ended = time.monotonic()
                for follower in self._followers.pop(call, ()):
                    self._enqueue(follower)

    def _next_call(self) -> Call | None:
        with self._lock:
            call = self._calls.popleft() if self._calls else None
            self._num_awake -= call is None
            if not self._calls:  # Waiters are woken once for a run of calls, and not after each.
                self._progress.notify_all()
            return call


class _Threads:
    """Runs a job once for each `wake_one`, at once, on an idle thread or a new one."""

    def __init__(self, job: Callable[[], None]) -> None:
        self._job = job
        self._wake_ups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._idle = threading.Semaphore(0)

    def wake_one(self) -> None:
        self._wake_ups.put(None)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._live, name="controller", daemon=True).start()

    def _live(self) -> None:
        while True:
            try:
                self._wake_ups.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):  # Otherwise a wake-up is on its way to this thread.
                    return
            else:
                self._job()
                self._idle.release()
