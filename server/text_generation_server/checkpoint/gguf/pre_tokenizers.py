"""What each value of `tokenizer.ggml.pre` stands for. A GGUF file has only this name for how BPE cuts text up."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PreTokenizer:
    """The settings of a family's published tokenizer that its GGUF files do not hold."""

    # Each pattern, in Oniguruma's syntax, cuts the previous one's pieces. Matches and the gaps between them are kept.
    splits: tuple[str, ...]
    # A piece that is itself a token is taken whole, even if no merges lead to it.
    ignore_merges: bool = False
    # These two apply where the file has no key of its own.
    add_bos: bool = False
    nfc: bool = False


def _character_class(code_points: str) -> str:
    """Spells hexadecimal code points and ranges, such as "41-5A B5", as a pattern."""
    ranges = ("-".join(rf"\x{{{end}}}" for end in item.split("-")) for item in code_points.split())
    return f"[{''.join(ranges)}]"


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_LOWER = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _cl100k(numbers: str) -> str:
    """The pattern of GPT-4, whose descendants differ in how they cut numbers."""
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{numbers}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def _o200k(numbers: str, word_end: str, after_symbols: str = r"[\r\n/]*", only: str = "") -> str:
    """The pattern of GPT-4o, which also cuts words where the case changes. `only` narrows its classes of letters."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    words = f"{_LEAD}{upper}*{lower}+{word_end}|{_LEAD}{upper}+{lower}*{word_end}"
    return f"{words}|{numbers}|{_SYMBOLS}{after_symbols}|{_SPACES}"


# DeepSeek lists these letters one by one. Unicode's classes of cased letters are wider.
_DEEPSEEK_LETTERS = _character_class(
    "41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C 38E-3A1 "
    "3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A "
    "1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 "
    "1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 "
    "212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D "
    "A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F "
    "104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943"
)
_DEEPSEEK_PUNCTUATION = _character_class("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_DEEPSEEK_CJK = _character_class("800-9FA5 AC00-D7FF") + "+"
_DEEPSEEK_LLM = PreTokenizer(
    (r"[\r\n]", rf"\s?{_DEEPSEEK_LETTERS}+", rf"\s?{_DEEPSEEK_PUNCTUATION}+", r"\s+$", _DEEPSEEK_CJK, r"\p{N}+")
)
_DEEPSEEK_CODER = PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, _DIGIT))
_DEEPSEEK_V3 = PreTokenizer(
    (
        _THREE_DIGITS,
        _character_class("4E00-9FA5 3040-30FF") + "+",
        _character_class("21-2F 3A-40 5B-60 7B-7E")
        + rf"[A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    )
)

_GPT2_WORDS = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_BLOOM_WORDS = r" ?[^(\s|.,!?…。，、।۔،)]+"
_QWEN35_WORDS = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_SEED_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SYMBOLS}|{_SPACES}"
_KIMI_WORDS = r"\p{Han}+|" + _o200k(_THREE_DIGITS, f"{_CONTRACTION}?", r"[\r\n]*", only=r"&&[^\p{Han}]")
_YOUTU_SCRIPTS = "|".join(
    f"{_character_class(script)}+"
    for script in (
        "AC00-D7A3 3131-318E",
        "FF01 2026 201C 201D 2018 2019 2014 FF1A FF1B FF0C 3001-303F FE30-FE4F",
        "3105-312F",
        "4E00-9FA5 3040-30FF",
    )
)
_RIGHT_ALIGNED_DIGITS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"

_GPT4 = PreTokenizer((_cl100k(_THREE_DIGITS),))
_QWEN2 = PreTokenizer((_cl100k(_DIGIT),))

_FAMILIES = {
    "deepseek-llm": _DEEPSEEK_LLM,
    "deepseek-coder": _DEEPSEEK_CODER,
    "deepseek-v3 joyai-llm hunyuan-dense": _DEEPSEEK_V3,
    "kimi-k2": PreTokenizer((_KIMI_WORDS,), ignore_merges=True),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": replace(_GPT4, ignore_merges=True, add_bos=True),
    "glm4 glm5": replace(_GPT4, ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": _GPT4,
    "minicpm5": PreTokenizer((_THREE_DIGITS, _cl100k(r"\p{N}+")), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": replace(_QWEN2, nfc=True),
    "stablelm2 megrez kormo f2llmv2 hunyuan solar-open": _QWEN2,
    "qwen35": PreTokenizer((_QWEN35_WORDS,)),
    "seed-coder": PreTokenizer((_SEED_WORDS,)),
    "tekken pixtral": PreTokenizer((_o200k(_DIGIT, ""),), ignore_merges=True, add_bos=True),
    "tekken-num3": PreTokenizer((_o200k(_RIGHT_ALIGNED_DIGITS, ""),), ignore_merges=True, add_bos=True),
    "gpt-4o llama4 kanana2 minimax-m2": PreTokenizer((_o200k(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _o200k(_DIGIT, f"{_CONTRACTION}?")), ignore_merges=True),
    "gpt-2 phi-2 mpt olmo gigachat a.x-4.0 mellum trillion granite-docling exaone4": PreTokenizer((_GPT2_WORDS,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2_WORDS)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2_WORDS, r"[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM_WORDS,)),
    "viking": PreTokenizer((_BLOOM_WORDS, _DIGIT)),
}
PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
