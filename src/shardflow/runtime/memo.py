"""Small results that several workers need, such as the scales of a band of rows."""

import functools
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

_KEPT = 4096


@dataclass
class _Cell:
    lock: threading.Lock = field(default_factory=threading.Lock)
    value: Any = None


class Memo:
    """The first worker that asks for a result makes it, and the others wait. Only the latest are kept."""

    def __init__(self) -> None:
        self._cell = functools.lru_cache(_KEPT)(lambda key: _Cell())

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        cell = self._cell(key)
        with cell.lock:
            if cell.value is None:
                cell.value = make()
            return cell.value
