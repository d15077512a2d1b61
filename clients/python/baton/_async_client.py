"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import grpc

from baton._errors import BatonError, Unreachable, from_rpc_error
from baton._retry import Routers, Tries, channel_options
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

if TYPE_CHECKING:
    from baton.v1.admin_pb2_grpc import AdminAsyncStub
    from baton.v1.inference_pb2_grpc import InferenceAsyncStub

Request = TypeVar("Request")
Reply = TypeVar("Reply")


class AsyncClient:
    """`Client` for asyncio, with the same arguments. Make it in the event loop that is to use it."""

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
        self._routers = Routers(routers, api_key, patience, retry_refusals)
        options = channel_options(keepalive)
        self._channels = [
            grpc.aio.secure_channel(address, credentials, options)
            if credentials
            else grpc.aio.insecure_channel(address, options)
            for address in self._routers.addresses
        ]
        self._stubs = [cast("InferenceAsyncStub", InferenceStub(channel)) for channel in self._channels]
        self._admins = [cast("AdminAsyncStub", AdminStub(channel)) for channel in self._channels]

    async def generate(
        self, request: GenerateRequest, *, timeout: float | None = None
    ) -> AsyncGenerator[Event, None]:
        """See `Client.generate`."""
        transcript = Transcript(request)
        tries = Tries(self._routers, timeout)
        while True:
            options: Any = tries.begin()
            responses = self._stubs[tries.router].Generate(transcript.request, **options)
            error: BatonError = Unreachable("the stream ended before its summary")
            try:
                async for response in responses:
                    if (event := transcript.record(response)) is not None:
                        tries.received(event)
                        yield event
                        if isinstance(event, Summary):
                            return
            except grpc.RpcError as failure:
                error = from_rpc_error(failure)
            finally:
                responses.cancel()
            await asyncio.sleep(tries.pause_after(error))

    async def call(
        self,
        method: Callable[["InferenceAsyncStub"], "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]"],
        request: Request,
        *,
        timeout: float | None = None,
    ) -> Reply:
        """See `Client.call`."""
        return await self._retry(
            lambda router, options: method(self._stubs[router])(request, **options), timeout
        )

    async def embed(self, request: EmbedRequest, *, timeout: float | None = None) -> EmbedResponse:
        """See `Client.embed`."""
        return await self.call(lambda stub: stub.Embed, request, timeout=timeout)

    async def rerank(self, request: RerankRequest, *, timeout: float | None = None) -> RerankResponse:
        """See `Client.rerank`."""
        return await self.call(lambda stub: stub.Rerank, request, timeout=timeout)

    async def score(self, request: ScoreRequest, *, timeout: float | None = None) -> list[ScoreResponse]:
        """See `Client.score`."""
        return await self._retry(
            lambda router, options: _collect(self._stubs[router].Score(request, **options)), timeout
        )

    async def list_workers(self, *, timeout: float | None = None) -> ListWorkersResponse:
        """See `Client.list_workers`."""
        request = ListWorkersRequest()
        return await self._retry(
            lambda router, options: self._admins[router].ListWorkers(request, **options), timeout
        )

    async def add_adapter(
        self,
        name: str,
        source: str,
        *,
        base_model: str = "",
        replace: bool = False,
        timeout: float | None = None,
    ) -> AddAdapterResponse:
        """See `Client.add_adapter`."""
        request = AddAdapterRequest(name=name, source=source, base_model=base_model, replace=replace)
        return await self._retry(
            lambda router, options: self._admins[router].AddAdapter(request, **options), timeout
        )

    async def remove_adapter(self, name: str, *, timeout: float | None = None) -> None:
        """See `Client.remove_adapter`."""
        request = RemoveAdapterRequest(name=name)
        await self._retry(
            lambda router, options: self._admins[router].RemoveAdapter(request, **options), timeout
        )

    async def update_weights(
        self, source: str, *, model: str = "", timeout: float | None = None
    ) -> UpdateWeightsResponse:
        """See `Client.update_weights`."""
        request = UpdateWeightsRequest(model=model, source=source)
        progress = await self._retry(
            lambda router, options: _collect(self._admins[router].UpdateWeights(request, **options)), timeout
        )
        return progress[-1]

    async def _retry(self, attempt: Callable[[int, Any], Awaitable[Reply]], timeout: float | None) -> Reply:
        """Calls `attempt` with a router's index until it succeeds, or no retry is worth making."""
        tries = Tries(self._routers, timeout)
        while True:
            options = tries.begin()
            try:
                return await attempt(tries.router, options)
            except grpc.RpcError as failure:
                error = from_rpc_error(failure)
            await asyncio.sleep(tries.pause_after(error))

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _collect(replies: AsyncIterable[Reply]) -> list[Reply]:
    return [reply async for reply in replies]
