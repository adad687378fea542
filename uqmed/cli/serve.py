"""``uqmed serve``."""

import gc
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any

from uqmed.bundle_folders import find_bundle


def serve(bundle: str, overlays: Sequence[str] = (), /, **settings: Any) -> None:
    find_bundle(bundle)  # before the imports, which take seconds
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))  # nothing has been taken yet
    from uqmed.service.service import Service
    from uqmed.workflow.failures import stopped_with_a_message

    log_to_terminal()
    service = Service(bundle, overlays, **settings)
    with stopped_with_a_message(service.job.scrub), service.running():
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: service.stop.set())
        gc.freeze()  # else each full collection would go through all of PyTorch's objects
        while not service.stop.is_set():
            service.step()


def log_to_terminal() -> None:
    logging.basicConfig(stream=sys.stdout, format="%(message)s", force=True)
    logging.getLogger("uqmed").setLevel(logging.INFO)
