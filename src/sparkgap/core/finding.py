"""One thing that a check, or a log, has to say."""

from typing import Literal

from sparkgap.core.errors import SparkgapError
from sparkgap.core.value import Value

Severity = Literal["error", "warning", "info"]


class Finding(Value):
    id: str
    severity: Severity
    message: str
    fix: str
    evidence: str = ""

    @classmethod
    def of(cls, name: str, error: SparkgapError) -> "Finding":
        return cls(id=name, severity="error", message=error.cause, fix=error.fix, evidence=error.detail)

    def as_error(self) -> SparkgapError:
        return SparkgapError(self.message, detail=self.evidence, fix=self.fix)
