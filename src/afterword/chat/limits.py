"""The limits of a request's size. They are checked before any work that grows with it."""

MAX_BODY_BYTES = 32 * 2**20
MAX_MESSAGES = 2048  # some templates take time that grows with the square of this
MAX_PICTURES = 256
MAX_CHAT_PIXELS = 500_000_000
MAX_TOOLS = 1024
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 256
MAX_BIASES = 1024
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_SCHEMA_CHARACTERS = 65_536  # of one that is enforced
MAX_GRAMMAR_CHARACTERS = 2**20  # for all the schemas of a call
MAX_VALUES = 200_000  # strings, numbers, lists and objects
MAX_NESTING = 64


def check_shape(value: object, name: str) -> None:
    """Raise ValueError if parsed JSON is nested too deeply, or holds too many values."""
    level, count = [value], 1
    for _ in range(MAX_NESTING):
        containers = [
            x.values() if isinstance(x, dict) else x for x in level if isinstance(x, dict | list)
        ]
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            raise ValueError(f"{name} has over {MAX_VALUES:,} values")
        level = [item for container in containers for item in container]
        if not level:
            return
    raise ValueError(f"{name} is nested over {MAX_NESTING} levels deep")
