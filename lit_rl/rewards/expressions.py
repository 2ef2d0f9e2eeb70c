"""An answer's mathematics as LaTeX, without the words around it.

Left to search a text itself, math-verify reads the bare 2\\sqrt{3} as 2, and "8 and 27" as 27.
"""

import re

from lit_rl.rewards.numbers import GROUPED, plain_numerals

LONGEST = 1000  # characters in an answer. A policy that loops would otherwise cost seconds for each completion
_SHORT_WORDS = "is|in|of|to|so|as|at|by|if|on|it|we|be|my|no|or|[A-Z][a-z]"  # other pairs of letters are products
_FUNCTIONS = "sqrt|sinh?|cosh?|tanh?|cot|sec|csc|log|exp"
_PIECE = re.compile(
    rf"""
    (?P<maths> \$\$.+?\$\$ | \\\[.+?\\\] | \\\(.+?\\\) | \\begin.+?\\end\{{\w+\}}
             | \$ (?!\d[^$\\]*\ [a-zA-Z]{{3}}) (?:\\[^\n]|[^$\\\n])+ \$ (?!\d) )    # and not two prices
    | (?P<and> \b(?:and|or)\b | [和或、，] )
    | \\[a-zA-Z]+ (?:\{{[^{{}}]*\}})? | \\. | \b(?:{_FUNCTIONS})\b
    | (?P<words> (?: (?<!\+\ ) (?<!\+) \b(?:[a-zA-Z]{{3,}}|{_SHORT_WORDS})\b (?!\ ?[+^])  # "abc + 1" has none
                   | [^\W\d_a-zA-ZΑ-ω]+ )
                 (?: \ (?!or\b) (?:[a-z]{{2}}|a) (?=\ [\w$]) )*
               | (?<=\ ) a (?=\ [a-z]{{3}}) | (?<=[^\d\s]): | :(?!\ ?\d) | \.(?!\d) | [\n。?] )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_DELIMITERS = re.compile(r"(?<!\\)(?:\$|\\[][()])|\\\$|[€£¥₹]|\*\*(?!\d)|(?<![\w)])\*\*")
_UNIT = r"(?:\\(?:text|mathrm|mbox)\{(?![ie]\})[^{}]+\}|[ckm]m|kg|(?<=[ /])(?:[mgsh]|mg|ft|m[lL]|hr))(?:\^\{?\d\}?)?"
_FINAL_UNIT = re.compile(rf"(?<=[\d}}i])(?:(?:[ /~]|\\[ ,;]){{0,3}}{_UNIT}){{1,3}}$")


def has_maths(text: str) -> bool:
    """Return whether the text holds a number or LaTeX, or is the letter of a choice."""
    return bool(re.search(r"[\d\\$√π∞]|^\(?[A-Za-z]\)?$", plain_numerals(text)))


def last_expression(text: str) -> str:
    """Return the last stretch of mathematics, in which "and" and "or" join a list, or "" if there are only words."""
    stretches = [""]
    for piece in _PIECE.finditer(plain_numerals(text[-2 * LONGEST :])):
        if piece.lastgroup == "words":
            stretches.append("")
        else:
            stretches[-1] += "," if piece.lastgroup == "and" else piece[0]
    maths = [stretch for stretch in stretches if has_maths(stretch) or len(stretches) == 1]
    return _as_latex(maths[-1]) if maths and len(maths[-1]) <= LONGEST else ""


def _as_latex(stretch: str) -> str:
    latex = _DELIMITERS.sub("", stretch).replace("**", "^")
    latex = re.sub(r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}", latex).replace("√", r"\sqrt")
    latex = re.sub(r"(?<=\d)e([-+]?\d+)$", r"\\times 10^{\1}", latex.replace("π", r"\pi ").replace("∞", r"\infty "))
    if not re.search(r"[(\[]", latex):  # (1,234) is a point
        latex = GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), latex)
    latex = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", latex)  # 3 1/2
    latex = re.sub(r",(?:\s*,)+", ",", latex).lstrip(" \n,;)").rstrip(" \n,;(/")
    working, _, result = latex.rpartition("=")
    if not re.search(r"[^\W\d]|[<>]", re.sub(r"\\(?:times|cdot|div|frac)", "", working)):
        latex = result  # without an unknown, it is no equation to compare
    return _FINAL_UNIT.sub("", latex)
