"""The blocking client."""

import time
from collections.abc import Callable, Generator, Sequence
from typing import Self, TypeVar

import grpc

from baton._errors import BatonError, Unreachable, from_rpc_error
from baton._retry import Routers, Tries, channel_options
from baton._transcript import Event, Transcript
from baton.v1.inference_pb2 import GenerateRequest, Summary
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
            patience: The seconds for which a call goes on trying while it gets no further.
            keepalive: A router that is silent for this long is pinged, and given up on after as long again.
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

    def generate(
        self, request: GenerateRequest, *, timeout: float | None = None
    ) -> Generator[Event, None, None]:
        """Yields one Started, then Deltas and one Finished for each choice, then one Summary.

        If a router is lost, the stream goes on from the next with the same tokens. `timeout` is the seconds for
        all tries together. Closing the generator cancels the generation.
        """
        transcript, tries = Transcript(request), Tries(self._routers, timeout)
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
        """Makes a call with one reply, with the same retries, as in `call(lambda stub: stub.Embed, request)`."""
        tries = Tries(self._routers, timeout)
        while True:
            options = tries.begin()
            try:
                return method(self._stubs[tries.router])(request, **options)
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
