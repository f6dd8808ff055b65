"""The wordings that rules.py looks for, in English and Chinese.

§ is an answer's mark, ¬ is any other character but a line end, and … is FILLER. Every repeat is bounded, or is never
tried twice, so that reading takes linear time.
"""

import re

FILLER = (  # what may stand before an answer, such as ": most likely option"
    r"(?:[\s:(\['⟦=≈€£¥】-]|\b(?:[a-z]{2,12}ly|most|indeed|thus|therefore|then|about|around|options?|choice|letter"
    r"|an?|the|[a-z](?= ?=))\b|选项|大?约|一[个只座种]){0,12}+"
)


def cue(*alternatives: str) -> re.Pattern[str]:
    pattern = "|".join(alternatives).replace("…", FILLER)
    pattern = pattern.replace("§", "[\ue000-\uf8ff]").replace("¬", "[^\ue000-\uf8ff\n]")
    return re.compile(pattern, re.IGNORECASE | re.ASCII)  # so that \b sets English apart from Chinese


IS = r"(?:\b(?:is|are|was|were|be)\b|'s\b)"
VERBS = rf"(?: (?:{IS}|can|would|must|seems|also|the|most|[a-z]{{2,12}}ly)){{1,5}}"  # " would be the most"
NOT = r"(?:\b(?:not|cannot|never|neither|nor|hardly)\b|n't\b)"
RIGHT = r"(?:correct|right|best|final|true|closest|appropriate|accurate|plausible|likely|better)"
WRONG = r"(?:wrong|incorrect|false|unlikely|impossible|ruled out|eliminated|excluded|tempting|(?<=is )out\b|too \w)"
UNIT = r"(?: ?(?:(?![ \d.,;:()=+×])¬){1,12}?)??"  # after a number

# How a reply is laid out.

MARK = cue("§")
SENTENCE_END = cue(r"(?<=[.!?;\n])")
CLAUSE_END = cue(
    r"(?<=[.!?;,\n])|(?<=§[:)])|(?= - |\((?!§))",
    r"(?=\b(?:but|so|because|since|while|whereas|which|(?:al)?though|(?:and|as) (?:it|the|there|I))\b)",
    r"(?=但|而|因为|所以|因此)",
)
NEXT_QUESTION = cue(r"\nquestion:")  # which a base model may go on to ask itself
BRACKETED = cue(r"(?<![a-z])[(\[【] ?(§) ?[)\]】]")
NEXT_IN_A_ROW = (
    rf"{UNIT}[⟧ ,(]{{0,3}}(?:\bor\b|[/~]|或者?|还是选?)…§",  # "A or B", "12 m or 14 m"
    r"[⟧ ]{0,2}(?:and|to|in|(?:[a-z]{2,9} )?of|[-&和与到至⟦])…§",  # "A and B", "10 to 12", "3 rows of 4"
    r"⟧?[,;](?: and)?…§(?! (?:is|was|has|does|would)\b|[不错是])",  # "A, B", but not "A, and B is wrong"
    r"[.:)]? ?(?:the )?§(?= ?(?:[^\w ]|$|because|or\b|and\b))| §",  # "B. dog"
)
IN_A_ROW = cue(f"§(?:{'|'.join(NEXT_IN_A_ROW)})+")
WORKING = cue(rf"§(?:{UNIT}\)? ?[-+×x÷/] ?\(?§){{1,9}}{UNIT}\)? ?(?=[=≈])")  # the "6 × 4" of "6 × 4 = 24"
IN_A_FORMULA = cue(
    r"§(?= ?[+×÷]|:§| ?[-/] ?[a-z]\b(?![ '][a-z]))",  # "5 + x", "3:4"
    r"(?:[+×÷/√±]|\\[a-z]{2,6}|\b[a-z] -|[a-z]\(|\b(?:twice|double|times|plus|minus|root of)) ?[({]?§",  # "sin(5)"
)

# Not choosing.

RECONSIDERS = cue(
    r"\b(?:wait|actually|oops|no,|on (?:second thoughts?|reflection)|chang\w{1,3} my mind|correction|I mean)",
    r"\b(?:scratch that|look(?:ing)? (?:again|closer|more closely)|closer (?:look|inspection)|reconsider)",
    r"等等|更正|其实",
)
DENIES = cue(
    rf"(?<!if )(?:{NOT}(?: be)?|不是|而非|排除)…§",
    r"\b(?:rather than|instead of|unlike|(?:any|every)thing but|rule out|exclude)…§",
    rf"§(?:, which|[.,] (?:this|that))?{VERBS} (?:{WRONG}|not (?:the )?{RIGHT})",  # "A is wrong"
    r"§(?:[ .:(-]{1,3}(?:wrong|incorrect|too \w)|项?[都均]?(?:不正确|不对|错))",  # "A: incorrect"
)
DOUBTS = cue(
    rf"{NOT}|\b{WRONG}|\b(?:no(?! doubt)|none|nothing|without|except|absent)\b",
    r"\b(?:lack|fail|refuse|reject|remove|eliminate|mistake)[nsd]?\b",
    r"\b(?:(?<!no )doubt|whether|unless|if|or|suppose|assum\w{1,3}|thought|would have|partly)\b|\?",
    r"\b(?:than|compared|between|least|less|worst|second best|as many|as much)\b|[<>≤≥≠]",
    r"\b(?:similar to|is like|opposite of|far from)\b",
    r"\b(?:over|under|above|below|up to|at most|almost|nearly|half)…§|§ and(?: up| over| more|$)",
    r"[不没非比或]|无(?!疑)|是否|如果|之间|以[上下]",
)
CONDITION = cue(r"\b(?:if|otherwise|or)\b|如果|否则")
OFFERS = cue(  # another answer, after the one that was given
    r"\b(?:(?:could|might|may|can)(?: [a-z]{2,8}){0,3}? be|(?:so|as) is|(?:so|therefore,?) it (?:is|must be))…(§)",
    r"\b(?:also|(?<![a-z] )(?<!§ )or|maybe|perhaps|possibly|otherwise|alternatively|if not)\b,?(?: it is| it's)?…(§)",
    r"(§)(?: [a-z]{2,8}){0,3} (?:also|equally|just as|as well|too|possible)\b",
    r"(?:[也或]是?|可能是)…(§)|(§)也",
)
REFUSAL = (
    rf"(?:{NOT}|\b(?:unable|impossible|hard|difficult|no way)\b)(?: \w{{1,12}}){{0,3}}? "
    r"(?:tell|say|determined?|decide|know|identify|confirm|find|read|see|sure|certain|clear|enough|provided|given|among)\b"
    r"|\b(?:unsure|unclear|sorry|depends|could you|please)\b|无法|不能?确定|难以|很难|看不|抱歉|没有一个"
)
PLAN = r"\b(?:let's|let (?:us|me)|(?:I|we) will|need(?:ed)?)\b|首先|让我"
HESITATES = cue(rf"(?:{REFUSAL}|{PLAN})(?:(?!\bbut\b|但)[^.!?\n])*+")  # to the end of its sentence, or its "but"
OBJECTS = cue(r"\b(?:but|however|yet|now)\b|但")
CUT_OFF = cue(
    r"(?:\b(?:the|an?|and|or|but|of|to|in|by|with|which|is|are|we|so|as)|[,:=+×(])$",
    r"[.\n](?:(?![.!?])¬){15,200}\w$",  # a later sentence that has no end
)
ASIDE = cue(r"\W{0,3}(?:because|since|as|while|whereas|(?:al)?though|which|with|given|using)\b| ?(?:\(|因为|虽然)")
IN_PASSING = cue(r"\b(?:in|on|at|of|for|from|with|by|per|after|behind)…§")

# Choosing.

DECLARATION = cue(
    rf"\b(?:answer|(?:{RIGHT}|my) (?:option|choice|pick|guess))\b[a-z ]{{0,40}}?(?:{IS}|:)",  # "The answer to it is"
    r"\banswer(?=\n| -)|^answer\b|⟦|答案[应该就]{0,2}[是为选]?|答:|正确的?(?:选项)?[是为:]",
)
CHOOSES = r"\b(?:I|we)(?:'d|'ll| would| will)? (?:choose|pick|select|go with|go for)\b|选择?(?!项)是?"
DECLARES = cue(rf"(?:{DECLARATION.pattern}|{CHOOSES})…(§)")
CALLS_RIGHT = cue(
    rf"(§){VERBS} (?:{RIGHT}\b(?! (?:of|to|in|at|on|next)\b)|answer)",
    r"(§)(?:[ :(-]{1,3}correct|(?:选?项)?[是最也]?(?:正确|符合))",
)
ALONE = cue(r"(?m:^[ (\[⟦•-]{0,4}(?:option |a |the )?(§)[ .)⟧]{0,3}$)")
OPENS = cue(r"[ (\[•-]{0,4}(?:option |an? |the )?(§)(?:[.:)!\n]|,? (?:because|since)| ?[,(-](?![^.\n]{0,200}§))")
LISTS = cue(r"(?:\n\W{0,4}?|[.;] )(?:option |a |the )?(§)(?:[.:)\n]| -|$)", r"(§)[.)] (?-i:[a-z])")
CONCLUDES = cue(
    r"\b(?:so|therefore|thus|hence|in total|a total of|which (?:means|leaves)|leaving|making)\b,?", "所以|因此|综上"
)
STATES = cue(rf"(?:{IS}|[=≈是为有]|\b(?:equals?|gives?|get|yields?|comes to|shows?)\b)…(§)")
STATES_ANOTHER = cue(rf"{IS} an? ¬")  # something that is no option
STATES_AN_OPTION = cue(rf"(?:{IS}|\bto) option (§)")
BEFORE_A_PLAIN_NUMBER = cue(
    rf"(?:^|[\n:=≈⟦是为有]|{IS}|\b(?:see|count|has|have|shows|contains|equals|gives|total of))"
    r" ?(?:about |approximately |exactly |only )?[€£¥]?$"
)
SUBJECT = cue(rf"(?:it|this|that|they|the(?: (?!and\b)[\w']{{1,20}}){{1,8}}?) ?{IS} (?:an? |the )?")  # "The disc is "
REASON = cue(r",? (?:because|since|which)\b")
NEXT_SENTENCE = cue(r"[.\n]\s?(?=(?-i:[A-Z])\S{0,20} \S{1,20} \S)")  # of three words or more
HEDGES = cue(r"\b(?:or|maybe|perhaps|possibly|might|could|also|wrong|incorrect)\b", RECONSIDERS.pattern)
