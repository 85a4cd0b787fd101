"""User-facing errors, and escaping of the untrusted text (file names, JSON keys) in messages."""

import logging
import re

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of undecodable bytes.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each character of `text` that a terminal would interpret with its Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _escape_lines(message: str) -> str:
    return "\n".join(map(escape_control_characters, message.split("\n")))


class InputError(ValueError):
    """An unusable file, setting or query, shown without a traceback. Its text is safe to print."""

    def __str__(self) -> str:
        return _escape_lines(super().__str__())


class EscapingFormatter(logging.Formatter):
    """A log formatter that escapes every control character except the newline."""

    def format(self, record: logging.LogRecord) -> str:
        return _escape_lines(super().format(record))
