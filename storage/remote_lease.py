"""One writer per remote folder, by a small object that is taken, renewed and released by conditional writes.

No clocks are compared. A lease is dead once a rival has itself seen it unchanged for EXPIRY seconds, and its
holder stops trusting it well before that.
"""

import contextlib
import itertools
import json
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from shardflow.storage.errors import LeaseLostError, PermanentError
from shardflow.storage.folder import Lease
from shardflow.storage.local_lease import holder_name
from shardflow.storage.retrying import TransientError
from shardflow.storage.transfers import StoppedError, stopped_by

EXPIRY = 30.0
_RELEASED = b'{"holder": null}\n'


class Slot(ABC):
    """The lease's object."""

    atomic = True
    """Whether the store itself enforces the condition of `swap`."""
    private = False
    """No other process can reach it, so there is no network delay to wait out."""

    @abstractmethod
    def read(self) -> tuple[bytes, str] | None:
        """Its content and version."""

    @abstractmethod
    def swap(self, data: bytes, version: str | None) -> str | None:
        """Write if it is still at `version`, or absent for None. Returns the new version, or None."""

    @abstractmethod
    def erase(self, fence: Callable[[], None]) -> None:
        """Remove it, unless `fence` raises."""


def _now() -> float:
    """Counts the time that the machine was suspended, where the system can."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _holder(data: bytes) -> str | None:
    try:
        holder = json.loads(data)["holder"]
    except (ValueError, TypeError, KeyError):
        holder = "an unknown run"
    return None if holder is None else str(holder)[:200]


class RemoteLease(Lease):
    def __init__(self, slot: Slot, url: str, waiting: Callable[[str], None]) -> None:
        self._slot, self._url = slot, url
        self._token, self._beats = secrets.token_hex(16), itertools.count()
        self._version: str | None = None
        self._renewed, self._lost, self._erases = 0.0, False, False
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._acquire(waiting)
        self.exclusive = slot.atomic
        threading.Thread(target=self._keep_alive, name="shardflow-lease", daemon=True).start()

    def _acquire(self, waiting: Callable[[str], None]) -> None:
        seen, since = None, _now()
        while True:
            found = self._slot.read()
            if found != seen:
                seen, since = found, _now()
            holder = _holder(found[0]) if found else None
            if holder is None or _now() - since >= EXPIRY:
                self._version = found[1] if found else None
                if self._write(self._beat()) and self._confirm():
                    return
            else:
                waiting(f"{holder} (or, if it has died, {EXPIRY:g} s for its lease to end)")
                time.sleep(EXPIRY / 30)

    def _confirm(self) -> bool:
        """Some stores accept a condition and ignore it, so try two writes that must fail. Without the store's
        help, wait for rivals' writes to land: the last one wins."""
        for impossible in (None, '"00000000000000000000000000000000"'):
            if self._slot.atomic and (version := self._slot.swap(self._beat(), impossible)):
                self._slot.atomic, self._version = False, version
        if not self._slot.atomic:
            time.sleep(EXPIRY / (300 if self._slot.private else 15))
        return self._slot.atomic or self._is_ours()

    def _beat(self) -> bytes:
        """Each differs from the last, so that its version does."""
        return json.dumps({"holder": holder_name(), "token": self._token, "beat": next(self._beats)}).encode()

    def _is_ours(self) -> bool:
        found = self._slot.read()
        if found is None or self._token.encode() not in found[0]:
            return False
        self._version = found[1]
        return True

    def _write(self, data: bytes) -> bool:
        sent = _now()
        version = self._slot.swap(data, self._version)
        if version is None and self._is_ours():  # a write got through, but its reply was lost
            version = self._slot.swap(data, self._version)
        if version is not None:
            self._version, self._renewed = version, sent
        return version is not None

    def _renew(self, data: bytes) -> None:
        with self._lock:
            if self._lost or not ((self._slot.atomic or self._is_ours()) and self._write(data)):
                self._lost = True
                raise LeaseLostError.at(self._url)
            self._lost = data == _RELEASED

    def _keep_alive(self) -> None:
        while not self._ended.wait(EXPIRY / 6) and not self._lost:
            # `check` reports a failure, at the point where it matters.
            with contextlib.suppress(OSError, StoppedError), stopped_by(self._ended):
                self._renew(self._beat())

    def check(self) -> None:
        with self._lock:  # the clock alone will not do: it can stand still while a virtual machine is paused
            self._lost = self._lost or not self._is_ours()
        if self._lost or _now() - self._renewed > EXPIRY / 3:
            self._renew(self._beat())

    def fence(self) -> None:
        if self._lost:
            raise LeaseLostError.at(self._url)
        if _now() - self._renewed > EXPIRY * 2 / 3:
            raise TransientError("the lease has not been renewed")

    def release(self) -> None:
        """As a rule the object stays: a store may honour a condition on PUT and ignore it on DELETE."""
        self._ended.set()
        if self._erases:
            self.check()
            with contextlib.suppress(PermanentError), self._lock:  # what may not be erased is still released
                self._slot.erase(self.fence)
                self._lost = True
                return
        self._renew(_RELEASED)

    def erase_on_release(self) -> None:
        """A delete that arrives very late may hit a successor's lease. That run stops at its next check."""
        self._erases = True
