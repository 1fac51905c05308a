"""The error that crosses between Python and Rust."""


class BadInput(ValueError):
    """A failure that the user can mend. Its arguments are the cause and a hint."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause, hint)

    def __str__(self) -> str:
        return "{}\nhint: {}".format(*self.args)
