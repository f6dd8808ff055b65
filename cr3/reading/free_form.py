"""The rules that read an open answer: the number that a reply arrives at, or the words that it asserts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cr3.reading import cues
from cr3.reading.mentions import (
    Mention,
    Span,
    asserted,
    find_mentions,
    is_concluded,
    is_declared,
    is_in_main_clause,
    is_stated,
    is_tentative,
    narrowed,
    standing,
    with_second_thoughts,
)
from cr3.reading.naming import text_spans
from cr3.reading.numerals import Numeral, as_quantity, find_numerals, same_number
from cr3.reading.text import contains, without_markup

Verdict = tuple[str | None, bool]  # what a reply says (None if that cannot be read), and whether it is right
Rule = Callable[[Sequence[Mention]], list[Mention]]  # the numbers that stand, to those that are the answer

UNIT = r"(?: ?(?!(?:or|and|to|not|is|but)\b)[A-Za-z°\\/Ω\u4e00-\u9fff]{1,12}?(?:\^-?\d)?){0,2}"
RANGE = cues.cue(rf"{UNIT}[ 】,(]*(?:{cues.EITHER}(?: ?{cues.MAYBE})?|to\b|[-~到至]){cues.FILLER}", r" and ")
NO_QUANTITY = cues.cue(  # numbers that name or order things
    r"\b(?:fig(?:ure|\.)?|table|image|step|question|equation|part|case|chapter|section|page|row|column) §",
    r"[图表第]§|§(?:st|nd|rd|th)\b|(?:^|\n)§[.)] \w",
)
ONE_AS_A_WORD = cues.cue(r"\b(?:the|this|that|which|each|no|any|other) (?:\w+ )?one\b|\bone (?:of|can|another|by)\b")
WHAT_IS_ASKED = cues.cue(  # the "total cost" of "What is the total cost of the order?"
    r"\b(?:(?:what (?:is|was|are)|find|calculate|compute|determine) the|how many) ([a-z ]{3,40}?)"
    r"(?= (?:of|in|on|at|for|to|between|if|when|that|is|are|was|were|do|does|did|has|have|can)\b|[,.?(])"
)
OPERATOR_BEFORE = cues.cue(r"(?:[+×÷/^√]|\\sqrt|§(?: ?[-x]|:(?! )| by)|\b(?:times|plus|divided by)) ?\(?$")
OPERATOR_AFTER = cues.cue(
    rf"^{UNIT}\)? ?(?:[+×÷]|[=≈] ?\(?§|[-x/] ?[§(]|(?:times|plus|divided by) §)",
    r"^(?: ?(?:\\sqrt|\\pi|[π√^])|:§| by §)",  # 2π, 3:4 and "4 by 4" are not the numbers that they start with
)


def read_result(text: str, question: str = "") -> Numeral | None:
    """The number that a plain text gives as its answer, or None if it gives none or several.

    >>> read_result("It is 6, not 8.").digits, read_result("Either 12 or 14."), read_result("See figure 2.")
    ('6', None, None)
    """
    numerals = {str(index): numeral for index, numeral in enumerate(quantities_in(text))}
    spans = [Span(numeral.start, numeral.end, name) for name, numeral in numerals.items()]
    mentions = standing(find_mentions(text, spans, RANGE))
    rules: list[Rule] = [
        declared_number,
        opening_number,
        concluded_number,
        partial(asked_number, question),
        stated_number,
    ]
    for rule in rules:  # the surest first
        chosen = rule(mentions)
        if chosen:
            first, *others = (numerals[name] for name in sorted(with_second_thoughts(chosen, mentions), key=int))
            return first if all(same_number(first, other) for other in others) else None
    return None


def quantities_in(text: str) -> list[Numeral]:
    pronouns = {place for match in ONE_AS_A_WORD.finditer(text) for place in range(*match.span())}
    kept = []
    for numeral in find_numerals(text):
        context = text[max(0, numeral.start - 12) : numeral.start] + "§" + text[numeral.end : numeral.end + 3]
        is_pronoun = numeral.start in pronouns
        is_list_number = numeral.start == 0 and not re.search(r"\n2[.)] ", text)
        if not is_pronoun and (is_list_number or not NO_QUANTITY.search(context)):
            kept.append(numeral)
    return kept


def is_result(mention: Mention) -> bool:
    """Unlike the 8 and the 6 of "8 × 6 = 48"."""
    return not OPERATOR_BEFORE.search(mention.before[-14:]) and not OPERATOR_AFTER.search(mention.after)


def declared_number(mentions: Sequence[Mention]) -> list[Mention]:
    r"""The last number that is boxed or called the answer, or the result of the sum that is.

    >>> read_result("The answer is 8 × 3 = 24. It took 2 steps.").digits
    '24'
    """
    declared = [mention for mention in mentions if is_declared(mention) and not is_tentative(mention)]
    if not declared:
        return []
    return [mention for mention in mentions if mention.at >= declared[-1].at and is_result(mention)][:1]


def concluded_number(mentions: Sequence[Mention]) -> list[Mention]:
    """The result in the last sentence that draws a conclusion.

    >>> read_result("The time is 4 s, so the speed is 5 m/s over the 20 m.").digits
    '5'
    """
    results = [mention for mention in asserted(mentions) if is_result(mention)]
    concluded = [mention for mention in results if is_concluded(mention)]
    if not concluded:
        return []
    later = [mention for mention in results if mention.at > concluded[-1].at and is_stated(mention)]
    goes_on = any(is_in_main_clause(mention) for mention in later)
    return [] if goes_on else best_of(by_sentence(concluded)[-1])


def opening_number(mentions: Sequence[Mention]) -> list[Mention]:
    r"""A number that is the whole first sentence, with its unit.

    >>> read_result("24 square cm\nThe base is 8 cm.").digits
    '24'
    """
    if not mentions:
        return []
    first = mentions[0]
    opens = re.fullmatch(rf"(?i)[^\w§]*(?:(?:{cues.ROUGHLY}|{cues.SURELY}) )?", first.before)
    stands_alone = re.fullmatch(rf"{UNIT}[^\w§]*", first.clause_after.partition(":")[0].partition("(")[0])
    return [first] if opens and stands_alone and is_result(first) and not is_tentative(first) else []


def asked_number(question: str, mentions: Sequence[Mention]) -> list[Mention]:
    """The last number that is stated of the very thing that the question asks for.

    >>> read_result("The perimeter is 24 m. Each side is 6 m.", "What is the perimeter of the yard?").digits
    '24'
    """
    asked = WHAT_IS_ASKED.findall(question)
    if not asked:
        return []
    results = [mention for mention in asserted(mentions) if is_result(mention) and is_stated(mention)]
    about_it = [m for m in results if contains(f"{m.clause_before}§{m.clause_after}", asked[-1])]
    return best_of(by_sentence(about_it)[-1]) if about_it else []


def stated_number(mentions: Sequence[Mention]) -> list[Mention]:
    """The last sentence that states just one number, or else the last that has any.

    >>> read_result("The area is 24 cm^2. The base is 8 cm and the height is 6 cm.").digits
    '24'
    """
    results = [mention for mention in asserted(mentions) if is_result(mention)]
    sentences = by_sentence(narrowed(results, is_in_main_clause, is_stated))
    single = [sentence for sentence in sentences if len(sentence) == 1]
    if single and all(is_tentative(mention) for [mention] in single):
        return [mention for [mention] in single]
    return best_of((single or sentences)[-1]) if sentences else []


def by_sentence(mentions: Sequence[Mention]) -> list[list[Mention]]:
    sentences: dict[int, list[Mention]] = {}
    for mention in mentions:
        end = mention.at + len(mention.sentence_after)
        sentences.setdefault(end, []).append(mention)
    return list(sentences.values())


def best_of(sentence: Sequence[Mention]) -> list[Mention]:
    """The last number that the main clause states, or else its first. If they are all tentative, all of them."""
    kept = narrowed(sentence, is_in_main_clause, is_stated, lambda mention: not is_breakdown(mention))
    if all(is_tentative(mention) for mention in kept):
        return kept
    return kept[-1:] if is_stated(kept[0]) else kept[:1]


def is_breakdown(mention: Mention) -> bool:
    """Such as the 2 of "There are 4: 2 on each side"."""
    return re.search(r"§[^§]*:[^=]*$", mention.sentence_before) is not None


def judge_open(text: str, golds: Sequence[str], question: str = "") -> Verdict:
    """Right if the reply's number equals a gold number, or if it asserts a gold text.

    >>> judge_open("So it comes to about $1,250.00 in all.", ["1250"]), judge_open("Not Tampa.", ["Tampa"])
    (('1250', True), ('Not Tampa.', False))
    """
    text = without_markup(text)
    numbers = {gold: as_quantity(without_markup(gold)) for gold in golds}
    for gold in golds:
        if not numbers[gold] and asserts(text, gold):
            return gold, True
    if not any(numbers.values()):
        return after_answer_is(text) or None, False
    result = read_result(text, question)
    if result is None:
        return None, False
    return result.digits, any(same_number(result, number) for number in numbers.values() if number)


def asserts(text: str, gold: str) -> bool:
    """A long text could hold the gold by chance, so there it must be what something is said to be."""
    stated = after_answer_is(text)
    written = without_markup(gold).strip(" .")
    if stated.strip(" .()【】").casefold() == written.casefold():
        return True
    spans = [replace(span, answer=gold) for span in text_spans(stated, {"": written})]
    mentions = asserted(standing(find_mentions(stated, spans)))
    if len(stated) <= 2 * len(gold) + 26:
        return bool(mentions)
    return any((is_stated(mention) and is_in_main_clause(mention)) or mention.at < 5 for mention in mentions)


def after_answer_is(text: str) -> str:
    return re.split(r"(?i)answer(?: is:?|:)|答案[是为]?:?", text)[-1].strip()


def first_number(text: str) -> str | None:
    """TallyQA's rule: the first number, in digits.

    >>> [first_number(text) for text in ("There are two, not 3.", "twenty-one", "1,000")]
    ['2', '21', '1000']
    """
    numerals = find_numerals(without_markup(text))
    return numerals[0].digits if numerals else None
