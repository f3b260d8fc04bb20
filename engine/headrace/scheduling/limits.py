"""What holds requests back for now, besides the rows and blocks that there are."""

from dataclasses import dataclass, field

from headrace.scheduling.state import RequestState


@dataclass(slots=True)
class Limits:
    """The operator's limits on a step, and the lower ones that apply for a while after a step ran out of memory."""

    requests: int
    """The operator's limit on running requests."""
    tokens: int
    """The operator's limit on the tokens of a step."""
    lowered_requests: int | None = None
    lowered_tokens: int | None = None
    is_draining: bool = False
    """While this is set, only requests that have started may go on."""
    suspects: dict[RequestState, int] = field(default_factory=dict)
    """The requests of a step that failed, with the tokens that each has sampled since. Each has steps to itself."""
    on_trial: RequestState | None = None
    """The suspect whose step is being planned."""

    def sits_out(self, request: RequestState) -> bool:
        """Whether the search for the cause of a failed step keeps the request out of the step that is being planned."""
        if self.on_trial is None:
            return request in self.suspects
        return request is not self.on_trial

    @property
    def are_lowered(self) -> bool:
        return self.lowered_requests is not None

    @property
    def running(self) -> int:
        """The most requests that may run now."""
        return min(self.requests, self.lowered_requests or self.requests)

    @property
    def step_tokens(self) -> int:
        """The most tokens that a step may have now."""
        return min(self.tokens, self.lowered_tokens or self.tokens)

    def halve(self, num_requests: int, num_tokens: int | None) -> None:
        """Lowers the limits to half of a step that was too large. Without chunked prefill, `num_tokens` is None."""
        self.lowered_requests = max(num_requests // 2, 1)
        self.lowered_tokens = max(num_tokens // 2, 1) if num_tokens else None

    def double(self) -> None:
        """Raises lowered limits again, and lifts them once they have reached the operator's."""
        if self.running == self.requests and self.step_tokens == self.tokens:
            self.lowered_requests = None
            self.lowered_tokens = None
        else:
            self.lowered_requests = 2 * self.running
            self.lowered_tokens = 2 * self.step_tokens
