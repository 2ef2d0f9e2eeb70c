"""Numbers as people and models write them, in the digits of any script."""

import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

Value = Fraction | str  # text for what has no rational value, such as a root or a time of day

_SIGNS = str.maketrans("−－–﹣＋．／٫٬’％⁄∕·", "----+./.,'%//×")
_SUPERSCRIPT = re.compile("⁻?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_LATEX_SPACE = re.compile(r"(?<=\d)(?:\\[,; ]|[\u00a0\u2009\u202f]|~)(?=\d)")
_INTEGER = r"""
    (?: [1-9]\d{0,2} (?P<separator>[,' ]) \d{3} (?:(?P=separator)\d{3})* (?!\d)
      | [1-9]\d? (?:,\d\d)+ ,\d{3} (?!\d)                                       # India's 12,34,567
    )"""
GROUPED = re.compile(rf"(?<![\d.]) {_INTEGER}", re.VERBOSE)
_POINTS_GROUP = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:(?:\.\d{3}){2,}(?:,\d+)?|\.\d{3},\d+)(?![\d.]?\d)")  # 1.234,5
_DECIMAL_COMMA = re.compile(r"(?<![\d.])(?<!\d,)(?:\d+,\d\d?|0,\d+)(?![,.]?\d)")
_PLAIN = r"(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)"  # ".5", but not "so...5" or "done.5"
_POWER = r"\^(?:\{-?\d{1,3}\}|\(-?\d{1,3}\)|-?\d{1,3}(?!\d))"
_FUNCTION = r"(?:\\?sqrt(?:\[\d\])?|√|\\(?:log(?:_\d|_\{\d+\})?|ln|sin|cos|tan))"
_MAGNITUDES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_NUMBER = re.compile(
    rf"""
    (?<=[^\W\d]|\}}) [_^] (?:\{{-?\d+\}}|-?\d+)                          # no number: x_1, cm^2
    | (?P<minus> (?<![0-9A-Za-z)\]}}%-]) - (?:\\?[$€£¥₹])? )?            # after an operand, a dash subtracts or spans
      (?: (?:(?P<whole>\d+)\ ?)? \\frac \{{(?P<above>-?{_PLAIN})\}} \{{(?P<below>-?{_PLAIN})\}}
        | (?P<symbolic> (?:{_PLAIN}\ ?)? {_FUNCTION} \ ?[{{(]?\d+[}})]? (?:/\d+)?
                      | {_PLAIN} \ ?(?:\\pi|π) (?:/\d+)?
                      | (?:\\pi|π) / \d+
                      | \\frac (?:\{{ (?:[^{{}}]|\{{[^{{}}]*\}})* \}}){{2}}
                      | \d+\.\d* \\overline\{{\d+\}}                      # a repeating decimal
                      | \d+ _ (?:\d+|\{{\d+\}})                           # a number in another base
                      | \d+ (?::(?!00)\d\d?(?!\d))+                      # a time or a ratio
                      | \d+ (?:/\d+){{2,}} )                             # a date
        | (?:(?P<units>\d+)\ (?=\d+/\d))? (?P<over>{_PLAIN}) \ ?/\ ? (?P<under>{_PLAIN})
        | (?:(?P<factor>{_PLAIN}) \ ?(?:\\times|\\cdot|[×x*])\ ? (?=10\^))? (?P<base>\d{{1,20}}) (?P<power>{_POWER})
        | (?P<plain> {_PLAIN} (?:[eE][-+]?\d{{1,3}}(?!\d))? ) (?::00\b)?
      )
      (?: (?:\ |\\text\{{|\\\ ){{1,3}} (?P<magnitude>{"|".join(_MAGNITUDES)}) )?
    """,
    re.VERBOSE,
)
_HAN_DIGITS = "〇零一二两兩三四五六七八九"
_HAN_UNITS = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8}
# 3万5千 is a number, but the 千 of 5千克 belongs to its unit.
_HAN_SCALED = re.compile(rf"(?<![\d.])(?:{_PLAIN}[百千]?[万萬亿億]){{1,2}}(?:\d[千百十])*\d{{0,4}}")
_HAN_ALONE = re.compile(
    rf"([负負]?)([{_HAN_DIGITS}十][{_HAN_DIGITS}{''.join(_HAN_UNITS)}]{{0,20}})[个個只人元岁天年次本]?。?"
)


def plain_numerals(text: str) -> str:
    """Return the text with the digits 0 to 9, and with ASCII or LaTeX for signs, superscripts and the likes of ½."""
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    text = _SUPERSCRIPT.sub(lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}", text)
    text = _VULGAR_FRACTION.sub(_as_latex_fraction, text)
    text = _LATEX_SPACE.sub(" ", text.translate(_SIGNS).replace("{,}", ",").replace(r",\!", ","))
    text = re.sub(r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}", re.sub(r"\\[dt]frac", r"\\frac", text))
    if alone := _HAN_ALONE.fullmatch(text):  # amid other words, these characters are seldom numbers
        return "-" * bool(alone[1]) + _read_han(alone[2])
    return _HAN_SCALED.sub(lambda number: _read_han(number[0]), text)


def last_values(text: str) -> set[Value]:
    """Return what the text's last number may mean: one value, but "2 million" may also answer "how many millions?".

    >>> last_values("from 3 to 1.234,5") == {1234.5}
    True
    """
    text = _POINTS_GROUP.sub(lambda number: number[0].replace(".", "").replace(",", "."), plain_numerals(text))
    text = GROUPED.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    text = _DECIMAL_COMMA.sub(lambda number: number[0].replace(",", "."), text)
    numbers = [number for number in _NUMBER.finditer(text) if number.lastgroup and re.search(r"\d", number[0])]
    if not numbers:
        return set()
    number = numbers[-1]
    try:
        value = _value(number)
    except ZeroDivisionError:
        return {number[0]}
    if isinstance(value, str):
        return {"-" * bool(number["minus"]) + value}
    value *= -1 if number["minus"] else 1
    return {value, value * 10 ** _MAGNITUDES.get(number["magnitude"], 0)}


def are_equal(first: Value, second: Value) -> bool:
    """Compare exactly, except that a data set may hold a fraction, such as a third, as the nearest float."""
    if isinstance(first, str) or isinstance(second, str) or 1 in (first.denominator, second.denominator):
        return first == second
    return abs(first - second) * 10**15 <= abs(first)


def _as_latex_fraction(character: re.Match) -> str:
    above, below = unicodedata.normalize("NFKC", character[0]).split("⁄")
    return rf"\frac{{{above}}}{{{below}}}"


def _value(number: re.Match) -> Value:
    def part(name: str, default: int = 0) -> Fraction:
        return Fraction(Decimal(number[name] or default))  # int() refuses thousands of digits

    if number["symbolic"]:
        return re.sub(r"[\\ {}()]", "", number["symbolic"]).replace("√", "sqrt").replace("π", "pi")
    if number["above"]:
        return part("whole") + part("above") / part("below")
    if number["over"]:
        return part("units") + part("over") / part("under")
    if number["base"]:
        return part("factor", 1) * part("base") ** int(number["power"].strip("^{}()"))
    return part("plain")


def _read_han(numeral: str) -> str:
    """Return a Chinese or Japanese numeral, which may hold digits too, in digits."""
    for unit, size in reversed(_HAN_UNITS.items()):
        if unit in numeral:
            times, _, rest = numeral.rpartition(unit)
            if len(rest) == 1 and rest not in _HAN_UNITS:  # 三百五 is 350, and 三百零五 is 305
                return f"{(Decimal(_read_han(times or '1')) + Decimal(_read_han(rest)) / 10) * size:f}"
            return f"{Decimal(_read_han(times or '1')) * size + Decimal(_read_han(rest or '0')):f}"
    digits = numeral.replace("两", "二").replace("兩", "二")
    return "".join(str(int(unicodedata.numeric(each))) if each in _HAN_DIGITS else each for each in digits)
