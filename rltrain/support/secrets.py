"""Recognises a secret by where it stands."""

import re

_WORDS = r"password|passwd|pwd|secret|secret_?key|token|api_?key|access_?key|private_?key|credentials?|authorization"
_NAME = re.compile(rf"(^|[_.-])({_WORDS})$", re.IGNORECASE)
_IN_URL = [
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),
    re.compile(r"https?://([^/\s:@]{16,})@"),
    re.compile(rf"[?&;](?:\w*(?:{_WORDS})|key|sig)=([^&;\s'\"]+)", re.IGNORECASE),
]
_SHORTEST = 8  # a game's `token` may be an X


def secret_spans(name: str, text: str) -> list[tuple[int, int]]:
    """Where a text holds secrets: all of it under a name such as `api_key`, and else the credentials of its URLs."""
    if _NAME.search(name) and len(text) >= _SHORTEST and "${" not in text:
        return [(0, len(text))]
    found = sorted(match.span(1) for pattern in _IN_URL if "://" in text for match in pattern.finditer(text))
    apart = [span for i, span in enumerate(found) if not i or span[0] >= found[i - 1][1]]
    return [(start, stop) for start, stop in apart if "{" not in text[start:stop]]  # a reference, or a template
