"""What every switched layer has."""


class Switched:
    precision: str | None = None

    def __repr__(self) -> str:
        stock = f"simplegemm.{super().__repr__()}"
        return f"{stock[:-1]}, precision={self.precision!r})" if self.precision else stock
