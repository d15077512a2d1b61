"""Which router a call goes to, whether it is tried again, and when. Both clients share this."""

import random
import time
from collections.abc import Sequence
from typing import TypedDict

from baton._errors import BatonError, DeadlineExceeded, Overloaded, QuotaExceeded, Unavailable
from baton._transcript import Event
from baton.v1.inference_pb2 import Delta, Started

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0


class CallOptions(TypedDict):
    """The keyword arguments of one gRPC call."""

    timeout: float | None
    metadata: tuple[tuple[str, str], ...]


class Routers:
    """A fleet's routers, and how a client treats them."""

    def __init__(
        self, addresses: str | Sequence[str], api_key: str | None, patience: float, retry_refusals: bool
    ) -> None:
        self.addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not self.addresses:
            raise ValueError("the client has no routers; give at least one")
        for address in self.addresses:
            if address.startswith(("http://", "https://")):
                raise ValueError(f"the router {address!r} must be HOST:PORT; for TLS, give credentials")
        self.metadata = (("authorization", f"Bearer {api_key.strip()}"),) if api_key else ()
        self.patience = patience
        self.retry_refusals = retry_refusals
        self.current = 0
        """The router that calls go to until it fails."""


def channel_options(keepalive: float) -> list[tuple[str, int]]:
    milliseconds = max(round(keepalive * 1000), 1)
    return [
        ("grpc.keepalive_time_ms", milliseconds),
        ("grpc.keepalive_timeout_ms", milliseconds),
        ("grpc.http2.ping_timeout_ms", milliseconds),
        # A stream sends nothing after its request, and by default could then ping only twice.
        ("grpc.http2.max_pings_without_data", 0),
        # Despite its name, this is the time that a connection may take to open.
        ("grpc.min_reconnect_backoff_ms", milliseconds),
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.max_reconnect_backoff_ms", 1000),
        ("grpc.max_receive_message_length", -1),
    ]


class Tries:
    """The tries of one call."""

    def __init__(self, routers: Routers, timeout: float | None) -> None:
        self._routers = routers
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._may_wait = routers.retry_refusals
        self._failures = 0
        self._failing_since = 0.0
        self.router = routers.current

    def begin(self) -> CallOptions:
        """Begins a try, and sets `router` to the index of the router to call."""
        self.router = self._routers.current
        left = None if self._deadline is None else self._deadline - time.monotonic()
        if left is not None and left <= 0:
            raise DeadlineExceeded("the deadline passed")
        return {"timeout": left, "metadata": self._routers.metadata}

    def received(self, event: Event) -> None:
        if isinstance(event, Started):
            # A stream that has begun is always retried, since giving up would lose its work.
            self._may_wait = True
        elif isinstance(event, Delta):
            self._failures = 0

    def pause_after(self, error: BatonError) -> float:
        """The seconds until the next try. Raises the error if none is worth making."""
        routers = self._routers
        now = time.monotonic()
        if isinstance(error, Unavailable | Overloaded) and routers.current == self.router:
            routers.current = (self.router + 1) % len(routers.addresses)
        if self._failures == 0:
            self._failing_since = now
        self._failures += 1
        rounds = self._failures // len(routers.addresses)
        # Another router may be up, so each gets one try with no pause.
        if isinstance(error, Unavailable) and rounds == 0:
            return 0
        if not (self._may_wait and isinstance(error, Unavailable | Overloaded | QuotaExceeded)):
            raise error
        backoff = min(_FIRST_PAUSE * 2.0 ** min(max(rounds - 1, 0), 16), _LONGEST_PAUSE)
        # The jitter keeps the callers of a router that died from all coming back at once.
        pause = (backoff if error.retry_after is None else error.retry_after) + random.uniform(0, backoff / 2)
        is_too_late = self._deadline is not None and now + pause >= self._deadline
        if is_too_late or now + pause - self._failing_since > routers.patience:
            raise error
        return pause
