"""Our own texts: ordinary ones of several kinds, and the odd ones on which implementations part."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import cycle, islice

_LONGEST_SPELT = 80  # characters

PARAGRAPHS = (
    "The ferry left the harbour at six, before the bakeries had opened. Most of the passengers "
    "went below to sleep, but one woman stayed on deck with a flask of tea and watched the town "
    "sink behind the hills. She had not been back to the island for eleven years, and she was not "
    "sure that anyone would be waiting on the pier when it came into view.",
    "Water expands when it freezes, which is why ice floats and why pipes burst in winter. In the "
    "solid, each molecule is bound to four neighbours in an open lattice, and this takes more room "
    "than the crowded disorder of the liquid. A lake therefore freezes from the top down, and the "
    "fish survive in the slightly warmer water underneath the ice.",
    'def median(values):\n    """Return the middle value of a list of numbers."""\n    if not '
    'values:\n        raise ValueError("the list is empty")\n    ordered = sorted(values)\n    '
    "middle = len(ordered) // 2\n    if len(ordered) % 2 == 1:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "Question: A shop sells pencils in boxes of 12. A school orders 15 boxes and shares the "
    "pencils equally among 9 classes. How many does each class get?\nAnswer: There are 12 x 15 = "
    "180 pencils in all. Shared among 9 classes, that is 180 / 9 = 20. So each class gets 20 "
    "pencils, and none is left over at the end.",
    "Heat the oil in a wide pan and cook the onions slowly until they are soft and golden, which "
    "takes about fifteen minutes. Add the garlic, the tomatoes and a pinch of salt, and let the "
    "sauce simmer while the pasta boils. Keep a cup of the cooking water, and stir in as much of "
    "it as you need to make the sauce coat every piece.",
    "The council voted on Tuesday to close the old bridge to cars for eighteen months, after "
    "engineers found rust in two of its main cables. Buses will still be allowed to cross, one at "
    "a time. Shop owners on the east bank said that they had not been consulted, and asked for "
    "their rents to be lowered until the work is finished.",
    "Hi, I ordered a pair of walking boots last week and they arrived today, but they are a size "
    "too small. Could you tell me how to exchange them?\n\nOf course, and I am sorry about that. "
    "Put them back in their box, attach the label that came with the parcel, and drop it at any "
    "post office. We will send the larger pair as soon as it is scanned.",
    "Le marché ouvre tous les samedis matin sur la place de l'église. On y trouve des fruits, du "
    "fromage et du pain encore chaud. Der Zug nach Hamburg fährt heute von Gleis sieben ab und hat "
    "etwa zehn Minuten Verspätung. La biblioteca está cerrada los domingos, pero los libros se "
    "pueden devolver en el buzón de la entrada.",
    "A database index trades space for time. Without one, a query must read every row of the "
    "table; with one, it can go straight to the few rows that match. The price is paid on every "
    "write, because the index must be kept up to date. For that reason a table that is written "
    "often and read seldom should have as few indexes as possible.",
    "I wanted to like this film, and for the first half hour I did. The opening scenes are "
    "beautifully shot and the two leads are funny together. After that the plot loses its way, "
    "new characters appear for no reason, and the ending explains everything twice. It is not "
    "terrible, but it is at least forty minutes too long.",
    "Before printing, every book had to be copied by hand, and a single volume could take a "
    "scribe the better part of a year. Movable type changed that within two generations. By the "
    "end of the fifteenth century there were presses in more than two hundred towns, and books "
    "had become cheap enough for merchants and students to own.",
    "The tenant shall keep the premises in good repair and shall not make any alteration without "
    "the written consent of the landlord. Either party may end this agreement by giving two "
    "months' notice in writing. The deposit will be returned within thirty days of the end of the "
    "tenancy, less the cost of any damage beyond fair wear and tear.",
)

# Each question is answered by the paragraph at its index.
QUESTIONS = ("When did the Ferry leave?", "Why does ice float?", "median of a list in Python")

ODD = {
    "white space": (
        *(" ", "  ", " a", "a ", "a  b", "a" + " " * 17 + "b", "\ta\t\tb", "   1", "a \t b  "),
        *("a\u00a0b", "a\u2009b\u3000c", "a\u200bb", "\ufeffa", "a\x0bb\x0cc"),
    ),
    "line ends": ("\n", "a\n", "\na", "a\n\n\nb", "a\r\nb\r", "a \n b", "a\x85b\u2028c", ".\n\n"),
    "digits": ("7", "1234567890", "in 1999, 3.14159 of 1,000,000", "a1 22b  333", "٣٤ ５ ² ½ Ⅷ"),
    "case": ("Hello", "HELLO World", "camelCase", "İstanbul", "STRAẞE Straße", "ΟΔΟΣ", "ǅ"),
    "punctuation": (
        *("don't I'M we'll it\u2019s", "a , b . c ! d ? e 's", '"a" (b) [c] {d} <e>', "...!!!???"),
        *("a-b_c/d\\e", "$5 #1 @a ^~`|+=%&*", "«a» “b” — c…", "##a ▁b Ġc <0x41>"),
    ),
    "code": (
        *("x =\n    42", "if (a) {\n\treturn b[0];\n}\n", "def f():\n        pass  # why\n\n"),
        *('<p class="a">&amp;</p>', "https://example.org/a?b=1&c=%20", '{"a": [1, null]}'),
    ),
    "combining marks": (
        *("café", "cafe\u0301", "naïve Ångström", "a\u0323\u0307 a\u0307\u0323", "\u0301a"),
        *("ﬁn \uff21\uff22 ™", "\u1112\u1161\u11ab", "co\u00adoperate"),
    ),
    "scripts": (
        *("Привет, мир", "Γειά σου", "你好。世界a中b", "こんにちは カタカナ ｶﾀ", "안녕하세요"),
        *("مرحبا بالعالم", "שלום עולם", "नमस्ते दुनिया", "สวัสดีครับ", "𠀀𐍈"),
    ),
    "emoji": ("🙂", "a🙂b 🙂🙂", "👍🏽", "👩\u200d👩\u200d👧", "🇸🇪", "❤\ufe0f 1\ufe0f\u20e3"),
    "control characters": ("a\x00b", "a\x1b[0mb", "a\x7fb", "a\ufffdb", "a\u202eb"),
    "long words": ("a" * 99, "ab" * 51, "pneumonoultramicroscopicsilicovolcanoconiosis", "=" * 70),
}
# What tokenizers of the usual families reserve.
SPECIAL_WORDS = (
    *("[CLS]", "[SEP]", "[MASK]", "[PAD]", "[UNK]", "<s>", "</s>", "<pad>", "<unk>", "<mask>"),
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<bos>", "<eos>", "<extra_id_0>"),
)
_COMMON = "the old man and his dog went down to a small house by that river in time for work"


@lru_cache
def common_words(count: int, first: int = 0) -> str:
    """Each is one token in an English vocabulary. No stretch of them is like another."""
    words = _COMMON.split()
    strides = cycle(range(1, len(words)))
    rounds = ([words[n * stride % len(words)] for n in range(stride + 5)] for stride in strides)
    return " ".join(islice((word for each in rounds for word in each), first, first + count))


def shared_start(*sequences: Sequence[object]) -> int:
    """How many items they have in common, from the first on."""
    columns = enumerate(zip(*sequences, strict=False))
    return next((at for at, items in columns if len({*items}) > 1), min(map(len, sequences)))


def cleaned_up(decoded: str) -> str:
    """Without the spaces that WordPiece leaves before punctuation, as transformers removes them."""
    return re.sub(r" (?=[.?!,]|n't|'m|'s|'ve|'re)", "", decoded.replace(" ' ", "'"))


def spelt(text: str) -> str:
    """In quotes, with whatever can't be seen by itself as its escape. A long one has a gap."""
    if len(text) > _LONGEST_SPELT:
        part = _LONGEST_SPELT // 3
        return f"{spelt(text[:part])} ... {spelt(text[-part:])} ({len(text):,} characters)"
    return "".join(c if _stands_alone(c) else ascii(c)[1:-1] for c in repr(text))


def _stands_alone(character: str) -> bool:
    is_blank = "FILLER" in (name := unicodedata.name(character, "")) or "BLANK" in name
    return not is_blank and not unicodedata.category(character).startswith("M")
