"""The errors that Tiller raises on purpose."""


class TillerError(ValueError):
    """A mistake in the user's input. The message names the cause, and the command prints it without a traceback."""


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity turned up in a computation."""


class RankLostError(ConnectionError):
    """Another process of a distributed run has died, or has not answered in time."""
