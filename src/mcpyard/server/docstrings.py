"""A docstring as a description, and as notes on parameters."""

import re

_INDENTED = r"(?:\n*^[ \t]+.*$)"
_PARAMETERS = re.compile(
    rf"""
    ^(?:Args|Arguments|Parameters|Params):[ ]*${_INDENTED}+                  # Google
    | ^Parameters\n-+$(?:\n*^(?!.+\n-+$)(?:[ \t]+.*|[\w*, ]+[ ]:.*|\w+)$)+   # NumPy
    | ^[:@](?:param|parameter|arg|type)[ ].*${_INDENTED}*                    # Sphinx and Epydoc
    """,
    re.MULTILINE | re.VERBOSE,
)


def read_docstring(text: str) -> tuple[str | None, dict[str, str]]:
    """Only the section on parameters leaves the description: a warning after it must stay."""
    sections = _PARAMETERS.findall(text)
    if not sections:
        return text or None, {}
    import docstring_parser

    parsed = docstring_parser.parse("Summary.\n\n" + "\n".join(sections))
    notes = {p.arg_name: " ".join(p.description.split()) for p in parsed.params if p.description}
    if not notes:
        return text, {}
    return re.sub(r"\n{3,}", "\n\n", _PARAMETERS.sub("", text)).strip() or None, notes
