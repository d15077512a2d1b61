"""Why a call fails."""

from typing import Any

from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode


class BatonError(Exception):
    """The failure of a call, after every try that was worth making."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The seconds after which the router asked to be called again."""


class InvalidRequest(BatonError):
    """A field is wrong."""


class ContextTooLong(InvalidRequest):
    """The prompt does not fit the context."""


class NotFound(BatonError):
    """The fleet has no such model, adapter or worker."""


class ResumeMismatch(BatonError):
    """The stream cannot go on, as the fleet no longer serves the revision that it began on."""


class RevisionNotFound(BatonError):
    """The fleet does not serve the revision that the request pins."""


class BadSource(BatonError):
    """The workers may not or cannot read an adapter or a checkpoint from its source."""


class QuotaExceeded(BatonError):
    """The tenant is over its quota."""


class Overloaded(BatonError):
    """The router's queue or memory is full."""


class DeadlineExceeded(BatonError):
    """The deadline passed."""


class Unavailable(BatonError):
    """The router has no ready worker, is stopping, or has given up on a caller that fell behind."""


class Unreachable(Unavailable):
    """No connection could be made, or it broke."""


class Unauthenticated(BatonError):
    """The API key is missing or unknown."""


class PermissionDenied(BatonError):
    """The API key may not do this."""


class InternalError(BatonError):
    """The request broke its workers, or the server is not a router that knows the call."""


_BY_REASON: dict[str, type[BatonError]] = {
    "BAD_SOURCE": BadSource,
    "CONTEXT_TOO_LONG": ContextTooLong,
    "QUOTA": QuotaExceeded,
    "REVISION_NOT_FOUND": RevisionNotFound,
}
_BY_CODE: dict[StatusCode, type[BatonError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidRequest,
    StatusCode.OUT_OF_RANGE: InvalidRequest,
    StatusCode.NOT_FOUND: NotFound,
    StatusCode.FAILED_PRECONDITION: ResumeMismatch,
    StatusCode.RESOURCE_EXHAUSTED: Overloaded,
    StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    StatusCode.UNAVAILABLE: Unavailable,
    StatusCode.UNAUTHENTICATED: Unauthenticated,
    StatusCode.PERMISSION_DENIED: PermissionDenied,
}
_BROKEN_CONNECTION = {StatusCode.UNAVAILABLE, StatusCode.UNKNOWN, StatusCode.INTERNAL, StatusCode.CANCELLED}


def from_rpc_error(error: Any) -> BatonError:
    """Converts the error of a blocking or an asyncio gRPC call."""
    info = error_details_pb2.ErrorInfo()
    retry = error_details_pb2.RetryInfo()
    for key, value in error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(value).details:
                detail.Unpack(info if detail.Is(info.DESCRIPTOR) else retry)
    kind = _BY_REASON.get(info.reason) or _BY_CODE.get(error.code(), InternalError)
    # A router gives every error of its own a reason. One without comes from the connection or a proxy.
    if not info.reason and error.code() in _BROKEN_CONNECTION:
        kind = Unreachable
    retry_after = retry.retry_delay.ToTimedelta().total_seconds() if retry.HasField("retry_delay") else None
    return kind(error.details() or error.code().name, retry_after)
