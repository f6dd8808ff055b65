"""The words with which a reply declares, denies, doubts or concludes. Each cue has its English, then its Chinese.

They are matched in a text where § stands for each answer that is named, so that no word of an option is a cue.
A cue that ends in $ is looked for before the answer, and one that starts with ^ after it.
"""

import re


def cue(*alternatives: str) -> re.Pattern[str]:
    return re.compile("|".join(alternatives), re.IGNORECASE | re.ASCII)  # so that \b sets English apart from Chinese


# Parts of cues.

SURELY = r"(?:\w+ly|most|more|indeed|thus|therefore|then|hence|now|still|just|in fact|of course|also|far|much|here)"
ROUGHLY = r"(?:about|around|approx\.?|equal to|close to|closest to|almost|大?约为?|大概)"
NOUN = r"(?:\b(?:options?|choices?|letter|answer|an?|the)\b|选项|一[个只座种位条件张辆把朵棵头匹幅名架艘杯碗])"
FILLER = rf"(?:[^\w§.\u4e00-\u9fff]|\b{SURELY}\b|{ROUGHLY}|{NOUN}){{0,14}}"  # ": most likely option ("
IS = r"(?:\b(?:is|are|was|were|be|remains)\b|'s\b)"
VERB = rf"(?:(?:{SURELY}|is|are|was|would|should|must|has to|seems?|looks?|appears?|to|be|like|can|as|the|an?|my) )"
VERBS = VERB + "{0,6}"  # "would seem to be the "
NOT = r"(?:\b(?:not|cannot|never)\b|n't\b)"
CLOSED = r"^[ )\]】']*(?:选?项)?"  # what may stand between an answer and the words about it
BARE = r"(?i)[^\w§]*(?:(?:option|choice|选项)[^\w§]*)?"  # all that stands beside an answer that stands alone
RIGHT = r"(?:correct|right|best|final|true|closest|likely|appropriate|accurate|suitable|plausible|matching|better)"
WRONG = (
    r"(?:wrong|incorrect|false|unlikely|impossible|implausible|invalid|inaccurate|inconsistent|irrelevant|absent"
    r"|out\b|ruled out|eliminated|excluded|rejected|discarded|tempting|misleading|distractor|nowhere|too \w|less \w)"
)

# Where a sentence or a clause ends.

SENTENCE_END = cue(r"(?<!approx)(?<!fig)\.(?!\w)", r"[!?;\n]")
CLAUSE_END = cue(
    r",",
    r" - ",
    r"(?<!thing )(?=\b(?:but|so|because|since|while|whereas|(?:al)?though|therefore|thus|hence|however|yet)\b)",
    r"(?=\band (?:it|the|this|that|there|I|§ is|§ was)\b|\bas (?:it|the|there|they)\b)",
    r"(?=但|而|因为|由于|所以|因此)",
)

# What joins two answers into one mention: "A or B", "A, B and C", "A/B".

EITHER = r"(?:\bn?or\b|/|(?:或者?|还是|要么)[是选]?)"
BOTH = r"(?:\band\b|\bas well as\b|[,&和与及])"
MAYBE = r"(?:\b(?:maybe|perhaps|possibly|probably|else|even)\b|可能是?|也许是?)"
OR = cue(rf"[ )\]】',(]*(?:and/)?{EITHER}(?: ?{MAYBE})?{FILLER}")
AND = cue(rf"[ )\]】',]*{BOTH}{FILLER}")
OWN_VERB = cue(rf"{CLOSED}(?:(?:is|was|does|has|would|can)(?:n't|not)?\b|\w+s\b|[不是错太])")  # "B, and C is wrong"
LIST_GOES_ON = cue(r"^(?:,? or |, \d)")  # after the 14 of "12, 14 or 16"

# Choosing.

DECLARES = cue(
    rf"\banswer\b[^§.,\n]{{0,70}}?(?:{IS}|[:=-]){FILLER}$",  # "The answer to this would be: "
    rf"\b(?:answer|ans)\b{FILLER}$",
    rf"\b(?:{RIGHT}|my|the|only) (?:option|choice|letter|one|match|guess|pick|statement|caption|response)\b"
    rf"[^§.,\n]{{0,70}}?(?:{IS}|:){FILLER}$",
    rf"\b(?:choose|chose|pick|select|(?:go|going) (?:with|for)|opt for|settle on|lean\w* towards?){FILLER}$",
    rf"\bI(?:'d| would) say{FILLER}$",
    rf"(?:^|\n)(?:choice|selection|conclusion|result|final):{FILLER}$",
    rf"(?:答案|答(?=:))[应该就当只能定可]*[是为选]?{FILLER}$",
    rf"(?:正确|最佳|合适|符合题意)的?(?:选项|选择|一项)?(?:应该?)?[是为:]{FILLER}$",
    rf"选择?的?[是为]?(?!项){FILLER}$",
    r"【[^】§]{0,30}$",
)
CALLS_RIGHT = cue(
    rf"{CLOSED}(?:[:,(-] ?)?(?:(?:this|that|which) )?{VERBS}"
    rf"(?:{RIGHT}\b(?! (?:of|next|in|at|on|behind|above|below)\b)|(?:choice|pick|one)\b ?(?:[.,]|$)|answer\b)",
    rf"{CLOSED}(?:{SURELY} |best )?(?:fits|matches|describes)\b",
    rf"{CLOSED}(?:[:,] ?)?[是为才更最]*(?:正确|对的|符合|合适|答案)",
)
STATES = cue(
    rf"(?:{IS}|[=≈:]|\b(?:equals?|gives?|get|yields?|makes?|making|giving|leaves|leaving|covering|totals?|obtain)\b"
    r"|\b(?:shows?|depicts?|indicates?|suggests?|has|contains?|takes|costs|weighs|(?:looks?|seems?) like)\b"
    r"|\b(?:comes?|amounts?|points?|belongs?|up|out) to\b"
    r"|\b(?:an?|the) (?:\w+ ){1,2}of\b(?<!left of)(?<!right of)(?<!front of)(?<!top of)"  # "an area of "
    rf"|[是为有得共]|等于|得到|属于){FILLER}$",
    rf"{IS} (?:\w+ing|made (?:of|from)|(?:\w+ed )?(?:to|on|in|at))\b{FILLER}$",  # "is playing ", "is on the "
)
CONCLUDES = cue(
    r"\b(?:so(?! (?:that|far|much|many)\b)|therefore|thus|hence|consequently|overall|finally|altogether)\b",
    r"\bin (?:conclusion|total|all|short|summary)\b|\b(?:which|that|this) (?:means|leaves|makes|gives)\b",
    r"\b(?:leaving|making|giving|conclude|for a total)\b",
    r"所以|因此|故(?![宫事乡障])|综上|可见|可知|总共|一共",
)
RECONSIDERS = cue(
    r"\b(?:wait|actually|on (?:second thoughts?|reflection)|chang\w+ my mind|correction|I mean|reconsider\w*)\b",
    r"\b(?:(?:looking|look) (?:again|(?:more )?close\w*)|closer (?:look|inspection)|in fact|instead(?! of))\b",
    r"等等|更正|仔细看|再看|其实|实际上",
)

# Not choosing.

DENIES_NEXT = cue(
    rf"{NOT}(?! only)(?:(?!{IS}|:| and ).)*$",  # "It does not look like ", but not "What is not a fish is "
    rf"{NOT} (?:\w+ly )?(?:be|(?:\w+ ){{1,2}}to be|(?:think|believe|say|mean)\b.*){FILLER}$",
    rf"\b(?:no(?= )|neither|nor|without|except|unlike|than|instead of|lacks?)\b(?: \w+){{0,2}}?{FILLER}$",
    rf"\b(?:rul\w+ out|eliminat\w+|exclud\w+|reject\w*|discard\w*|unlikely to be|anything but){FILLER}$",
    rf"(?:\b(?:compared|mistaken|confused|opposed) (?:to|with|for)|§ over|\btoo \w+ (?:to be|for)){FILLER}$",
    rf"\b(?:wrong|incorrect|tempting) (?:answer|option|choice)s? {IS}{FILLER}$",
    r"(?:不(?![过同仅错远少难])|没有|并非|而非|绝非|排除|比(?![较例]))(?:(?!的是).){0,6}$",
)
DENIES_LAST = cue(
    rf"{CLOSED}{VERBS}(?:{WRONG}|not\b(?! only))",
    rf"{CLOSED}(?:{SURELY} )?(?:\w+n't|cannot|(?:do|does|did|could|will) not|fails?|lacks?|ignores?)\b",
    rf"{CLOSED}would (?!{VERBS}(?:{RIGHT}|answer|choice|guess|pick|fit|it)\b)",  # "A cat would have whiskers"
    rf"{CLOSED}[:(-] ?(?:(?:this|that|it) )?{VERBS}(?:{WRONG}|no\b|not\b|\w+n't|does not)",  # "A. basalt: too dark"
    rf"{CLOSED}(?:[:,] ?(?=[不错排][^§]{{0,2}}(?:[.,]|$)))?[是都均也并显然明可以被应]*(?:不|错|排除|没有|有误|太)",
)
DOUBTS = cue(
    r"\b(?:whether|unless|suppose|I doubt|doubtful|if(?!.*\b(?:would|will|then)\b))\b", r"是否|是不是|如果|假如|假设"
)
DECLINES = cue(
    rf"(?:{NOT}|\b(?:unable|impossible|hard|difficult|no way|too \w+(?: for me)?)\b)(?: \w+){{0,3}}? "
    r"(?:tell|say|determined?|answer(?:ed)?|choose|decide|identif\w+|know|judge|work(?:ed)? out|make out|calculated?"
    r"|computed?|distinguish\w*|recogni\w+|discern|verify|confirm|read|count|pick|select|solved?|found|find)\b",
    rf"{NOT} (?:be )?(?:\w+ly )?(?:sure|certain|clear|enough|possible|provided|given|listed|among)\b",
    rf"{NOT} (?:in|one of) the \w* ?(?:options|choices)\b|\bwould (?:be needed|need)\b",
    rf"{NOT} (?:see|view|access) (?:\w+ )?(?:image|picture|photo|figure)",
    r"\b(?:unsure|unclear|uncertain|unknown|insufficient|no idea|sorry|it depends)\b",
    r"\b(?:please|could you|can you) (?:provide|upload|share|send|clarify)\b",
    r"\b(?:none|neither) of (?:the |these |those )?(?!other|remaining)(?:\w+ )?(?:options|choices|answers|above)",
    r"\b(?:none|neither) (?:of (?:them|these) )?(?:is|are|fits?|match\w*)\b|\bno (?:correct )?(?:option|answer)\b",
    r"无法|不能(?:确定|判断)|不确定|难以|很难|看不[清出]|不清楚|不知道|[拿说]不准|不好说|抱歉|信息不足",
    r"没有(?:正确|合适|一个|任何选项)|(?:以上|所有|(?<!其[他余])选项)[^,.§]{0,4}[都均][不没错]",
)
BUT = cue(r"\b(?:but|however|still|nevertheless|guess|likely|probably)\b", r"但|不过|然而")
TENTATIVE = cue(r"\b(?:could|might|may|maybe|perhaps|possib\w+|either|if|otherwise)\b", r"可能|也许|或许|如果|否则")
OFFERS_NEXT = cue(
    rf"\b(?:(?:could|might|may|can)(?: also| equally| just as well| well)? be|{IS} also|so is|so (?:could|does)|as is"
    rf"|or|maybe|perhaps|possibly|otherwise|alternatively)\b(?:,? it(?: is|'s))?{FILLER}$",
    rf"(?:也|或者?|否则)(?:有?可能|许|可以)?[是选]?{FILLER}$",
)
OFFERS_LAST = cue(
    rf"{CLOSED}(?:is|are|seems|looks|could|might|may|can|would|fits|works)\b(?: be)? ?"
    r"(?:equally|just as|possible|(?:\w+ ){0,2}(?:too(?! \w)|as well))",
    rf"{CLOSED}{VERBS}(?:(?:could|might|may) )?also {VERBS}(?:{RIGHT}|possib|valid|fit|work|match|answer|reasonable)",
    rf"{CLOSED}(?:也|同样)(?:是|有?可能|正确|对|可以|符合)",
)
NEXT_TO_OR = cue(r"\bor (?:an? |the )?§|§ or \w", r"或者?§|§或")

# Neither choosing nor refusing.

ASIDE = cue(
    r"^\W*(?:because|since|as|given|while|whereas|(?:al)?though|with|which|where|when|after|despite|using|from|judging"
    r"|based on|(?:out )?of|at|note|check\w*|explanation|reason\w*|(?:this|that)(?: is|'s) because)\b",
    r"\([^)]*\w[^)]*$",  # within brackets
    r"^\W*(?:因为|由于|虽然|根据|其中)",
)
CONCEDES = cue(r"\b(?:al)?though\b|\bwhile\b|\bbut I\b.{0,20}(?:sure|certain)$", r"虽然|尽管")
PLANS = cue(
    r"\b(?:let(?:'s| us| me)|(?:we|I) (?:\w+ )?(?:need|have) to(?! (?:say|go|choose|pick)))\b",
    r"\b(?:we|I)(?: will|'ll| must| should) (?:first|now|check|look|compare|examine)\b",
    r"^\W*(?:first,? )?(?:(?:start|begin) by|consider|compare|check|look at|recall)\b|\bthe question (?:asks|is)\b",
    r"让我|我们(?:需要|先|来)|需要先|首先.?(?:看|观察|分析)",
)
WORKS_ON = cue(r"\b(?:next|now|then|still|let|we|need to|to (?:get|find))\b", r"\band the [\w ]+ is$", r"接下来|然后")
DANGLES = cue(
    r"(?:\b(?:the|an?|and|or|but|then|of|to|in|on|at|by|for|from|with|that|which|is|are|be|we|so|because|as|can|if)"
    r"|[,:=+×(]|然后|接着|[和再是])$"
)
