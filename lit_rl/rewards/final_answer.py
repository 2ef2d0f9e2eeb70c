"""Where a text gives its final answer. All the answer checkers look there, in completions and in references."""

import re
from collections.abc import Callable

_BOX_OR_BRACE = re.compile(r"\\(?:boxed|fbox)\s*\{|\\.|[{}]", re.DOTALL)
_ONLY_JOINS = re.compile(r"(?:[\s$,;]|\\[(),; ]|\\q?quad|\\text\{|\}|and|or|[和或、，]|\b[a-z](?:_\d)?\s*=)*")
_JOINS = re.compile(r"[,;和或、，]|and|or")
_ANNOUNCEMENT = re.compile(
    r"""
    (?: (?<!\#)\#{4}(?!\#)
      | (?: answer | antwort | réponse | respuesta | resposta | risposta | ответ | उत्तर | الجواب | الإجابة | 정답 )
        (?: [* ]{0,3} [:：] | \ is\b :? )
      | final\ answer \** \n
      | (?: 答案 | 答え ) [* ]{0,3} (?: [是为為は] [:：]? | [:：] )
    ) [*\s]*
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"(?<!\\)(?<!\b(?:St|Mt|Dr|Mr|Ms))(?<!\bMrs)[.!?][*\"”]*(?:\s|\Z)|[\n。！]|,? (?:because|since)\b|\Z"
)
_INITIALS = re.compile(r"(?:[A-Z][a-z]+ |[A-Z]\. ?){1,4}[A-Z]\.(?= [A-Z])")  # as in John F. Kennedy, or U.S. Navy
_DISPLAYED = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_STEP_NUMBER = re.compile(r"\d+[.)] +[^\s\d].*\n+.")
_VALUE_AND_UNIT = re.compile(r"(?:[a-z]\s*=\s*)?(?![^\W\d]{2})(?:[^\s=]+|\$[^$]+\$|\\\(.+\\\))(?: [^\W\d]+){0,2}")


def final_answer(text: str, is_answer: Callable[[str], object] = bool) -> str:
    r"""Return the part of the text that it marks as its answer, or else all of it.

    The last `<answer>` tags come first, then the last `\boxed{}`, and then the last announcement, such as "Answer:" or
    GSM8K's "####", after which comes something that `is_answer`. So "The answer is correct." hides no number.

    >>> final_answer(r"Each costs \boxed{3}, so all cost $\boxed{\frac{9}{2}}$.")
    '\\frac{9}{2}'
    >>> final_answer("**Answer:** 12 apples.\nThat took 3 steps.")
    '12 apples'
    """
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        text = before.rpartition("<answer>")[2]
    return (_boxed(text) or _announced(text, is_answer) or text).strip()


def _boxed(text: str) -> str:
    """Return what the last box holds. Boxes with only "and" or a comma between them are one answer, a list."""
    boxes: list[tuple[int, int, str]] = []
    opened: list[re.Match] = []
    for token in _BOX_OR_BRACE.finditer(text):
        if token[0] == "{" or len(token[0]) > 2:
            opened.append(token)
        elif token[0] == "}" and opened and (opener := opened.pop())[0] != "{":
            is_nested = boxes and boxes[-1][0] > opener.start()
            if not is_nested and (content := text[opener.end() : token.start()].strip()):
                boxes.append((opener.start(), token.end(), content))
    first = len(boxes) - 1
    while first > 0 and _only_joins(text[boxes[first - 1][1] : boxes[first][0]]):
        first -= 1
    return ", ".join(dict.fromkeys(content for *_, content in boxes[first:]))


def _only_joins(between: str) -> bool:
    return len(between) < 40 and bool(_ONLY_JOINS.fullmatch(between) and _JOINS.search(between))


def _announced(text: str, is_answer: Callable[[str], object]) -> str:
    """Return the announced answer. That is the next sentence if it is a value, for a whole solution may follow."""
    end = len(text)
    for announcement in reversed(list(_ANNOUNCEMENT.finditer(text))):
        rest = text[announcement.end() : end]
        end = announcement.start()
        sentence = _first_sentence(rest)
        later = rest[len(sentence) :]
        sentence = sentence.replace("**", "").strip()
        is_value = _VALUE_AND_UNIT.fullmatch(sentence) and not _STEP_NUMBER.match(rest)
        if is_answer(sentence) and (is_value or not any(map(str.isdigit, later))):
            return sentence
        if is_answer(rest):
            return rest
    return ""


def _first_sentence(text: str) -> str:
    if displayed := _DISPLAYED.match(text):
        return displayed[0]
    initials = _INITIALS.match(text)
    return text[: next(_SENTENCE_END.finditer(text, initials.end() if initials else 0)).start()]
