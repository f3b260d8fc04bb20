"""What holds requests back for now, besides the room that there is."""

from dataclasses import dataclass, field

from headrace.scheduling.state import RequestState


@dataclass(slots=True)
class Limits:
    """What an operator has set, and below that, what a lack of memory has left."""

    requests: int
    tokens: int
    spared_requests: int | None = None
    spared_tokens: int | None = None
    is_draining: bool = False
    """Only requests that have started may go on."""
    suspects: dict[RequestState, int] = field(default_factory=dict)
    """The requests of a step that failed, with the tokens that each has sampled since. Each has steps to itself."""
    on_trial: RequestState | None = None
    """The suspect whose step is being planned."""

    def sits_out(self, request: RequestState) -> bool:
        return request in self.suspects if self.on_trial is None else request is not self.on_trial

    @property
    def are_lowered(self) -> bool:
        return self.spared_requests is not None

    @property
    def running(self) -> int:
        return min(self.requests, self.spared_requests or self.requests)

    @property
    def step_tokens(self) -> int:
        return min(self.tokens, self.spared_tokens or self.tokens)

    def halve(self, requests: int, tokens: int | None) -> None:
        """Of a step that was too large. Without chunking, its tokens cannot be limited."""
        self.spared_requests, self.spared_tokens = max(requests // 2, 1), tokens and max(tokens // 2, 1)

    def double(self) -> None:
        if self.running == self.requests and self.step_tokens == self.tokens:
            self.spared_requests = self.spared_tokens = None
        else:
            self.spared_requests, self.spared_tokens = 2 * self.running, 2 * self.step_tokens
