"""Types that bound what a worker sends, since it runs users' code."""

from typing import Annotated

from pydantic import Field

MAX_NAME = 64

Count = Annotated[int, Field(ge=0, lt=2**53)]
Seconds = Annotated[float, Field(ge=0, le=1e10)]
Name = Annotated[str, Field(max_length=MAX_NAME)]
