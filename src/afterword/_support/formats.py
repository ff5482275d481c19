"""The version of each thing that we store. Every older version must keep opening."""

from afterword.errors import UsageError

VERSIONS = {
    "run": 2,
    "checkpoint": 2,
    "q_heads": 2,
    "store": 1,
    "memory": 1,
    "memory_state": 1,
    "engine": 1,
}


def check_version(kind: str, found: object, where: object) -> None:
    """Refuse a stored format version that this release cannot read."""
    if not isinstance(found, int) or not 1 <= found <= VERSIONS[kind]:
        raise UsageError(
            f"{where} has {kind} format {found}, and this release reads up to {VERSIONS[kind]}. "
            "Upgrade afterword."
        )
