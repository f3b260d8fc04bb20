class HeadraceError(Exception):
    """Its message is meant for the user, and needs no traceback."""


class RequestError(HeadraceError, ValueError):
    """The request is at fault, and would fail again."""


class UnavailableError(HeadraceError):
    """The queue is full or the engine is not running. The same request may succeed later."""


class StartupError(HeadraceError):
    """The model or the configuration cannot be served here."""


def first_line(error: BaseException) -> str:
    """Quotes another library's error inside one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


def queue_is_full(num_open: int, max_batch_size: int, max_queue_size: int) -> str:
    return (
        f"the queue is full: {num_open} requests are open, the limit for max_batch_size {max_batch_size} "
        f"and max_queue_size {max_queue_size}"
    )
