"""Let several threads call one AOTInductor package.

torch makes a second caller wait for the model while it holds the GIL, which the first needs to
finish our ops. A dense package holds the GIL throughout, so its callers take turns in any case.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

from sparselayers.core.torch_compat import AOTPackageLoader
from sparselayers.integrations.wrapping import Stock, wrap

_locks = weakref.WeakKeyDictionary[object, Any]()


@wrap(AOTPackageLoader, "boxed_run")
def _run_in_turn(stock: Stock, loader: object, *args: Any, **kwargs: Any) -> Any:
    with _locks.setdefault(loader, threading.Lock()):
        return stock(loader, *args, **kwargs)
