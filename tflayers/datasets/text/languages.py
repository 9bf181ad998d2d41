"""The languages that a model's labels such as `<|de|>` stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tflayers.errors import Error, show, suggest

# ISO 639, except that Whisper writes Javanese as "jw".
_NAMES = """
    af Afrikaans, am Amharic, ar Arabic, as Assamese, az Azerbaijani, ba Bashkir, be Belarusian, bg Bulgarian,
    bn Bengali, bo Tibetan, br Breton, bs Bosnian, ca Catalan, cs Czech, cy Welsh, da Danish, de German, el Greek,
    en English, es Spanish, et Estonian, eu Basque, fa Persian, fi Finnish, fo Faroese, fr French, gl Galician,
    gu Gujarati, ha Hausa, haw Hawaiian, he Hebrew, hi Hindi, hr Croatian, ht Haitian, ht Haitian Creole, hu Hungarian,
    hy Armenian, id Indonesian, is Icelandic, it Italian, ja Japanese, jw Javanese, jw jv, ka Georgian, kk Kazakh,
    km Khmer, kn Kannada, ko Korean, la Latin, lb Luxembourgish, ln Lingala, lo Lao, lt Lithuanian, lv Latvian,
    mg Malagasy, mi Maori, mk Macedonian, ml Malayalam, mn Mongolian, mr Marathi, ms Malay, mt Maltese, my Burmese,
    ne Nepali, nl Dutch, nn Nynorsk, no Norwegian, oc Occitan, pa Punjabi, pl Polish, ps Pashto, pt Portuguese,
    ro Romanian, ru Russian, sa Sanskrit, sd Sindhi, si Sinhala, sk Slovak, sl Slovenian, sn Shona, so Somali,
    sq Albanian, sr Serbian, su Sundanese, sv Swedish, sw Swahili, ta Tamil, te Telugu, tg Tajik, th Thai, tk Turkmen,
    tl Tagalog, tr Turkish, tt Tatar, uk Ukrainian, ur Urdu, uz Uzbek, vi Vietnamese, yi Yiddish, yo Yoruba,
    yue Cantonese, zh Chinese, zh Mandarin
"""
_CODES = {name.casefold(): code for code, name in re.findall(r"(\w+) ([\w ]+)", _NAMES)}


def languages_among(labels: Mapping[str, int]) -> dict[str, int]:
    """The labels of languages, by their codes."""
    return {name[2:-2]: label for name, label in labels.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", name)}


def language_code(language: str, known: Mapping[str, int]) -> str:
    """`language` is a code or an English name."""
    codes = {code: code for code in known} | {name: code for name, code in _CODES.items() if code in known}
    if (name := language.strip().casefold()) not in codes:
        raise Error(f"the model does not know the language {show(language)}. {suggest(name, codes)}")
    return codes[name]
