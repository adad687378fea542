"""The one error that users are meant to see."""


class InputError(ValueError):
    """Something that the user passed cannot be used. The message names the cause and the cure."""
