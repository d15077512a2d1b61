"""A client for Baton. One call gives one unbroken stream, whichever routers die or freeze under it.

with baton.Client(["router-a:50051", "router-b:50051"]) as client:
    for event in client.generate(baton.GenerateRequest(prompt="Once upon a time")):
        if isinstance(event, baton.Delta):
            print(event.text, end="")

Every message of the API is in `baton.v1.inference_pb2` and `baton.v1.admin_pb2`.
"""

from baton._async_client import AsyncClient
from baton._client import Client
from baton._errors import (
    BadSource,
    BatonError,
    ContextTooLong,
    DeadlineExceeded,
    InternalError,
    InvalidRequest,
    NotFound,
    Overloaded,
    PermissionDenied,
    QuotaExceeded,
    ResumeMismatch,
    RevisionNotFound,
    Unauthenticated,
    Unavailable,
    Unreachable,
)
from baton._parts import image_part, image_url_part, text_part
from baton._transcript import Event
from baton.v1.inference_pb2 import (
    Delta,
    EmbedRequest,
    Finished,
    GenerateRequest,
    Message,
    RerankRequest,
    Sampling,
    ScoreRequest,
    Started,
    Summary,
)

__all__ = [
    "AsyncClient",
    "BadSource",
    "BatonError",
    "Client",
    "ContextTooLong",
    "DeadlineExceeded",
    "Delta",
    "EmbedRequest",
    "Event",
    "Finished",
    "GenerateRequest",
    "InternalError",
    "InvalidRequest",
    "Message",
    "NotFound",
    "Overloaded",
    "PermissionDenied",
    "QuotaExceeded",
    "RerankRequest",
    "ResumeMismatch",
    "RevisionNotFound",
    "Sampling",
    "ScoreRequest",
    "Started",
    "Summary",
    "Unauthenticated",
    "Unavailable",
    "Unreachable",
    "image_part",
    "image_url_part",
    "text_part",
]
