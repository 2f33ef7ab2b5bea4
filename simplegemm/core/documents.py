"""JSON files that say what they are: tuning tables and measurements."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the file's place once it is whole, so that a failure loses nothing."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@dataclass(frozen=True)
class Format:
    name: str
    version: int  # the one written; a reader must also take the bodies of all earlier ones

    def dumps(self, body: dict[str, Any]) -> str:
        return json.dumps({"format": self.name, "version": self.version, **body}, indent=1)

    def write(self, path: Path, body: dict[str, Any]) -> None:
        with replacing(path) as draft:
            draft.write_text(self.dumps(body) + "\n", encoding="utf-8")

    def read(self, path: Path) -> dict[str, Any]:
        return self.loads(path.read_bytes(), path)

    def loads(self, text: bytes, path: Path) -> dict[str, Any]:
        try:
            body = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error})") from None
        if not isinstance(body, dict) or body.pop("format", None) != self.name:
            raise ValueError(f'{path} lacks "format": "{self.name}"')
        if (version := body.pop("version", None)) not in range(1, self.version + 1):
            raise ValueError(
                f"{path} has version {version!r}; this simplegemm reads up to {self.version}"
            )
        return body
