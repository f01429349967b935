"""Escaping of user-supplied text, such as labels and run names, for each document format."""

import re
import unicodedata

# An underscore between two alphanumeric characters, as in "rvl_bert", is not markup and stays unescaped.
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*\[\]|$~]|(?<![^\W_])_|_(?![^\W_]))")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_LATEX_REPLACEMENTS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: character for character in "ßæÆœŒøØłŁ\N{EN DASH}—°µ"},
}
# Maps Unicode combining marks to the LaTeX accent commands that exist in every font encoding.
_LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def escape_for_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML syntax escaped."""
    escaped = _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", _collapse_whitespace(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def escape_for_latex(text: str) -> str:
    """Return `text` on one line, in a form that pdflatex compiles without extra packages."""
    normalized = unicodedata.normalize("NFC", _collapse_whitespace(text))
    return "".join(map(_escape_latex_character, normalized))


def escape_for_spreadsheet(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _escape_latex_character(character: str) -> str:
    if character in _LATEX_REPLACEMENTS:
        return _LATEX_REPLACEMENTS[character]
    if " " <= character <= "~":  # printable ASCII
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and len(marks) == 1 and marks[0] in _LATEX_ACCENTS:
        return rf"\{_LATEX_ACCENTS[marks[0]]}{{{letter}}}"
    # pdflatex has no glyph for this character. Its code point keeps different names distinct.
    return f"(U+{ord(character):04X})"
