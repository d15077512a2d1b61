"""Joins the tries of one generation into one stream."""

from baton.v1.inference_pb2 import Delta, Finished, GenerateRequest, GenerateResponse, Started, Summary

Event = Started | Delta | Finished | Summary


class Transcript:
    """What a generation has received so far."""

    def __init__(self, request: GenerateRequest) -> None:
        self.request = GenerateRequest()
        """The request for the next try. After Started, its `resume` holds every token received."""
        self.request.CopyFrom(request)
        self._has_started = False
        self._finished: set[int] = set()

    def record(self, response: GenerateResponse) -> Event | None:
        """Returns the response's event, or None if an earlier try gave it or its kind is unknown."""
        resume = self.request.resume
        match response.WhichOneof("event"):
            case "started":
                resume.resume_token = response.started.resume_token
                while len(resume.choices) < (self.request.n or 1):
                    resume.choices.add()
                is_new = not self._has_started
                self._has_started = True
                return response.started if is_new else None
            case "delta":
                received = resume.choices[response.delta.choice]
                received.token_ids.extend(response.delta.token_ids)
                received.unmask_steps.extend(response.delta.unmask_steps)
                return response.delta
            case "finished" if response.finished.choice not in self._finished:
                self._finished.add(response.finished.choice)
                return response.finished
            case "summary":
                return response.summary
        return None
