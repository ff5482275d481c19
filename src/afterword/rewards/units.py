"""Tell a unit in brackets, as in "9 (apples)", from a factor, as in "3 (x+1)"."""

import re

# After a number: words and symbols, with at most a power at the end.
_BRACKETED = re.compile(
    r"(?<=\d)( ?)\(((?:[^\W\d_]|[ .'/$%\u00b0\u20ac\u00a3\u00a5-]){1,40}?)"
    r"(?:\^?[23\u00b2\u00b3])?\)(?! ?[(^\d])"
)
_WORD = re.compile(r"[^\W\d_]+")
_SHORT_UNITS = re.compile("m|g|[lL]|s|h|[cdkm]m|[km]g|m[lLs]|ft|in|yd|mi|oz|lb|hr|qt|pt|sq|cc")
_NOT_UNITS = re.compile(
    r"(?:arc)?(?:sin|cos|tan|cot|csc)h?|log|exp|sqrt|mod|abc|[wxyz]+|or|not"
    r"|alpha|beta|gamma|delta|theta|lambda|sigma|omega|phi|rho|tau"
)


def without_units(text: str) -> str:
    """Remove each bracketed unit that follows a number."""
    return _BRACKETED.sub(lambda match: "" if _is_unit(match[2], match[1]) else match[0], text)


def _is_unit(text: str, space: str) -> bool:
    words = _WORD.findall(text)
    if any(map(_NOT_UNITS.fullmatch, words)):
        return False
    if any(len(word) > 2 for word in words) or set(text) & set("$%\u00b0\u20ac\u00a3\u00a5"):
        return True
    # A letter or two may be variables: "3(m)" and "3 (m - g)" are products.
    return bool(space and words) and "-" not in text and all(map(_SHORT_UNITS.fullmatch, words))
