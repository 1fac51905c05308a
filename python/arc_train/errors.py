"""The exception for bad input, which both the Python and the Rust code raise and recognise."""


class BadInput(ValueError):
    """An error that the user can fix. Its arguments are the cause and a hint."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(cause, hint)

    def __str__(self) -> str:
        return "{}\nhint: {}".format(*self.args)
