"""The kinds of value that config keys take."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from jaxtrain import intervals
from jaxtrain.errors import ConfigError


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _interval(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():  # Such as 1e3.
        value = int(value)
    try:
        intervals.Interval.parse(value if isinstance(value, list) else [value], "it")
    except ConfigError:
        raise ValueError(
            "give a number of steps, 'N epochs', a list of both, or 0 for never"
        ) from None
    return value


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it must not hold a NUL character")
    return text


Int = Annotated[int, BeforeValidator(_no_bool), Field(lt=2**31)]
Float = Annotated[float, BeforeValidator(_no_bool)]
Count = Annotated[Int, Field(ge=1)]
Whole = Annotated[Int, Field(ge=0)]
Positive = Annotated[Float, Field(gt=0)]
NonNegative = Annotated[Float, Field(ge=0)]
Fraction = Annotated[Float, Field(ge=0, lt=1)]
Share = Annotated[Float, Field(ge=0, le=1)]
Interval = Annotated[Any, PlainValidator(_interval)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_no_nul)]
Mode = Literal["min", "max"]
