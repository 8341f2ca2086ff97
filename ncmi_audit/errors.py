"""The errors meant for users: a cause and a remedy, printed with no traceback."""

from collections.abc import Iterable


class AuditError(Exception):
    """Input that cannot be used. The command line prints it with no traceback, and exits 2.

    Args:
        cause: What is wrong, naming the file or option at fault.
        remedy: What the user can do about it.

    Example:
        raise AuditError(f"{path} holds no images.", "Check the path.")
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\n{remedy}".strip())
        self.cause = cause
        self.remedy = remedy


class Unsupported(AuditError):
    """A model lacks an optional capability, such as gradients. The cause says why."""


class ClassMismatch(AuditError):
    """The data's classes cannot be mapped to a model's outputs. `unrelated` says that they are plainly other classes,
    and not the model's own under wrong names or in a wrong order."""

    def __init__(self, cause: str, remedy: str, unrelated: bool) -> None:
        super().__init__(cause, remedy + " To train it on these classes, use `ncmi-audit finetune`." * unrelated)
        self.unrelated = unrelated


class NoLabels(AuditError):
    """A split has images but no labels at all, as a competition's test split does. The other splits can be used."""


class Diverged(AuditError):
    """Training broke down."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Name the first few items and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def brief(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    return " ".join(str(error).split())[:400] or type(error).__name__
