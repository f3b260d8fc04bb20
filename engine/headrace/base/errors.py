"""The errors that Headrace reports to its users."""


class HeadraceError(Exception):
    """The base of all errors whose message is meant for the user, and needs no traceback."""


class RequestError(HeadraceError, ValueError):
    """The request is at fault, and would fail again."""


class UnavailableError(HeadraceError):
    """The queue is full or the engine is not running. The same request may succeed later."""


class StartupError(HeadraceError):
    """The model or the configuration cannot be served here."""


def first_line(error: BaseException) -> str:
    """Returns the first line of another library's error, for quoting in a message."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
