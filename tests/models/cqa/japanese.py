"""Constructed Japanese questions. The unseen ones are about things that no training question names."""

from itertools import product

FORMS = (
    "{}について教えてください。",
    "{}のことで困っています。どうすればいいですか?",
    "おすすめの{}はありますか?",
    "初心者です。{}の選び方がわかりません。",
    "<p>{}に詳しい方はいますか?</p>",
)
THINGS = {
    "動物": ("犬 猫 うさぎ ハムスター 金魚 インコ", "子馬 亀 フェレット"),
    "料理": ("カレー 寿司 パスタ スープ ケーキ 天ぷら", "ピザ サラダ ラーメン"),
    "乗り物": ("自動車 バイク 自転車 電車 トラック 飛行機", "バス タクシー ヘリコプター"),
    "音楽": ("ピアノ ギター ドラム 合唱 ジャズ フルート", "バイオリン トランペット オーケストラ"),
}


def japanese_questions():
    """120 training questions and 60 unseen ones."""
    return [
        [
            {"question_id": f"{thing}-{number}", "text": form.format(thing), "categories": [category]}
            for category, things in THINGS.items()
            for thing, (number, form) in product(things[part].split(), enumerate(FORMS))
        ]
        for part in (0, 1)
    ]
