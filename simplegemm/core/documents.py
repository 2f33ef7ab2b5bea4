"""JSON files that say what they are: tuning tables and measurements."""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Format:
    name: str
    version: int

    def dumps(self, body: dict[str, Any]) -> str:
        return json.dumps({"format": self.name, "version": self.version, **body}, indent=1)

    def write(self, path: Path, body: dict[str, Any]) -> None:
        """By rename, so that a reader or a full disk never leaves half a file."""
        path = path.resolve()
        draft = path.with_name(f".{uuid.uuid4().hex}.draft")
        try:
            draft.write_text(self.dumps(body) + "\n", encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def read(self, path: Path) -> dict[str, Any]:
        try:
            body = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON ({error})") from None
        if not isinstance(body, dict) or body.pop("format", None) != self.name:
            raise ValueError(f'{path} lacks "format": "{self.name}"')
        if (version := body.pop("version", None)) != self.version:
            raise ValueError(
                f"{path} has version {version!r}; this simplegemm reads version {self.version}"
            )
        return body
