"""The blocking client."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Self, TypeVar

import grpc

from baton._errors import BatonError, Unreachable, from_rpc_error
from baton._retry import CallOptions, Routers, Tries, channel_options
from baton._transcript import Event, Transcript
from baton.v1.admin_pb2 import (
    AddAdapterRequest,
    AddAdapterResponse,
    ListWorkersRequest,
    ListWorkersResponse,
    RemoveAdapterRequest,
    UpdateWeightsRequest,
    UpdateWeightsResponse,
)
from baton.v1.admin_pb2_grpc import AdminStub
from baton.v1.inference_pb2 import (
    EmbedRequest,
    EmbedResponse,
    GenerateRequest,
    RerankRequest,
    RerankResponse,
    ScoreRequest,
    ScoreResponse,
    Summary,
)
from baton.v1.inference_pb2_grpc import InferenceStub

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class Client:
    """Calls the routers of one fleet. Threads may share it."""

    def __init__(
        self,
        routers: str | Sequence[str] = "localhost:50051",
        *,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        patience: float = 60,
        keepalive: float = 5,
        retry_refusals: bool = True,
    ) -> None:
        """
        Args:
            routers: Each is HOST:PORT.
            api_key: Sent with every call.
            credentials: Turns TLS on, as with `grpc.ssl_channel_credentials()`.
            patience: How many seconds a call keeps retrying without receiving a new token.
            keepalive: The seconds of silence before a router is pinged, and then before it counts as lost.
            retry_refusals: Whether a call waits and tries again before any router has taken it. Without
                this, each router is asked once, and only a stream that has begun is retried.
        """
        self._routers = Routers(routers, api_key, patience, retry_refusals)
        options = channel_options(keepalive)
        self._channels = [
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
            for address in self._routers.addresses
        ]
        self._stubs = [InferenceStub(channel) for channel in self._channels]
        self._admins = [AdminStub(channel) for channel in self._channels]

    def generate(
        self, request: GenerateRequest, *, timeout: float | None = None
    ) -> Generator[Event, None, None]:
        """Yields one Started, then Deltas and one Finished for each choice, then one Summary.

        If a router is lost, the stream goes on from the next with the same tokens. `timeout` is the seconds for
        all tries together. Closing the generator cancels the generation.
        """
        transcript = Transcript(request)
        tries = Tries(self._routers, timeout)
        while True:
            options = tries.begin()
            responses = self._stubs[tries.router].Generate(transcript.request, **options)
            error: BatonError = Unreachable("the stream ended before its summary")
            try:
                for response in responses:
                    if (event := transcript.record(response)) is not None:
                        tries.received(event)
                        yield event
                        if isinstance(event, Summary):
                            return
            except grpc.RpcError as failure:
                error = from_rpc_error(failure)
            finally:
                responses.cancel()
            time.sleep(tries.pause_after(error))

    def call(
        self,
        method: Callable[[InferenceStub], "grpc.UnaryUnaryMultiCallable[Request, Reply]"],
        request: Request,
        *,
        timeout: float | None = None,
    ) -> Reply:
        """Makes a call with one reply, with the same retries, as in `call(lambda stub: stub.Complete, request)`."""
        return self._retry(lambda router, options: method(self._stubs[router])(request, **options), timeout)

    def embed(self, request: EmbedRequest, *, timeout: float | None = None) -> EmbedResponse:
        """Gives one embedding for each input, in their order."""
        return self.call(lambda stub: stub.Embed, request, timeout=timeout)

    def rerank(self, request: RerankRequest, *, timeout: float | None = None) -> RerankResponse:
        """Orders documents by how well they answer a query, the best first."""
        return self.call(lambda stub: stub.Rerank, request, timeout=timeout)

    def score(self, request: ScoreRequest, *, timeout: float | None = None) -> list[ScoreResponse]:
        """Gives the scores of all positions. If a router is lost, the call starts over on the next."""
        return self._retry(
            lambda router, options: list(self._stubs[router].Score(request, **options)), timeout
        )

    def list_workers(self, *, timeout: float | None = None) -> ListWorkersResponse:
        """The workers and models as one router sees them.

        If the router has API keys, this method and the next three need an admin key.
        """
        request = ListWorkersRequest()
        return self._retry(
            lambda router, options: self._admins[router].ListWorkers(request, **options), timeout
        )

    def add_adapter(
        self,
        name: str,
        source: str,
        *,
        base_model: str = "",
        replace: bool = False,
        timeout: float | None = None,
    ) -> AddAdapterResponse:
        """Adds the LoRA adapter at `source`: a folder of the workers, a hub id or a bucket's URL."""
        request = AddAdapterRequest(name=name, source=source, base_model=base_model, replace=replace)
        return self._retry(
            lambda router, options: self._admins[router].AddAdapter(request, **options), timeout
        )

    def remove_adapter(self, name: str, *, timeout: float | None = None) -> None:
        """Refuses new requests for an adapter. Requests that have begun still finish."""
        request = RemoveAdapterRequest(name=name)
        self._retry(lambda router, options: self._admins[router].RemoveAdapter(request, **options), timeout)

    def update_weights(
        self, source: str, *, model: str = "", timeout: float | None = None
    ) -> UpdateWeightsResponse:
        """Moves a model to the checkpoint at `source`, and returns once all its workers have switched."""
        request = UpdateWeightsRequest(model=model, source=source)
        progress = self._retry(
            lambda router, options: list(self._admins[router].UpdateWeights(request, **options)), timeout
        )
        return progress[-1]

    def _retry(self, attempt: Callable[[int, CallOptions], Reply], timeout: float | None) -> Reply:
        """Calls `attempt` with a router's index until it succeeds, or no retry is worth making."""
        tries = Tries(self._routers, timeout)
        while True:
            options = tries.begin()
            try:
                return attempt(tries.router, options)
            except grpc.RpcError as failure:
                error = from_rpc_error(failure)
            time.sleep(tries.pause_after(error))

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
