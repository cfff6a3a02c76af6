"""The kinds of request that labctl can send, such as chat and completions."""


class RequestKind:
    """One kind of request."""

    name: str


class Chat(RequestKind):
    name = "chat"


class Completions(RequestKind):
    name = "completions"


REQUEST_KINDS: dict[str, RequestKind] = {
    "chat": Chat(),
    "completions": Completions(),
}
