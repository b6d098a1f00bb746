"""Signs of life during a start, which can take 20 minutes for a large model."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

_EVERY_SECONDS = 60.0


@contextmanager
def still(doing: str) -> Iterator[None]:
    """Say each minute that we are still `doing` something."""
    ended, began = threading.Event(), time.monotonic()

    def tell() -> None:
        while not ended.wait(_EVERY_SECONDS):
            log.info("Still %s, after %.0f min.", doing, (time.monotonic() - began) / 60)

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
