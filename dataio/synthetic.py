"""A synthetic corpus: short Chinese and English stories filled into templates.

It lets `python train.py` run offline. A model learns it almost perfectly, so its loss and its
acceptance rate say nothing about real text.
"""

import random
from pathlib import Path

from dataio.bpe import END_OF_TEXT

PROMPT = "在深夜，"
DESCRIPTION = "synthetic stories from templates"

# fmt: off
CHINESE_WORDS = {
    "time": "在深夜 在清晨 在黄昏 一个雨天 很久以前 那年冬天 一个夏天的午后 下雪的时候",
    "hero": "小狐狸 老木匠 小女孩 邮递员 小猫 渔夫 小兔子 画家 牧羊人 小熊",
    "friend": "猫头鹰 老奶奶 乌龟 小男孩 燕子 面包师 青蛙 守门人",
    "place": "森林里 小河边 山顶上 旧桥下 花园里 车站旁 海边 村子里 图书馆里",
    "thing": "一盏灯 一封信 一把钥匙 一张地图 一只风筝 一本旧书 一颗种子 一个铃铛",
    "mood": "好奇 高兴 惊讶 担心 激动",
    "sound": "脚步声 歌声 钟声 笑声 敲门声",
}
CHINESE_PLOT = [
    ["{time}，{hero}独自走在{place}。", "{time}，{hero}在{place}散步。", "{time}，{hero}坐在{place}，望着天空。"],
    ["四周很安静，只有风吹过的声音。", "远处忽然传来一阵{sound}。", "天上的云慢慢散开了。", ""],
    ["{hero}发现了{thing}，心里很{mood}。", "地上有{thing}，{hero}{mood}地把它捡了起来。"],
    ["“这是谁的呢？”{hero}小声问。", "{hero}决定去找它的主人。", "{hero}想了很久，也不知道该怎么办。"],
    ["这时，{friend}走了过来。", "走了很远，{hero}遇见了{friend}。", "{hero}跟着{sound}，找到了{friend}。"],
    ["{friend}笑着说：“这是我丢的，谢谢你！”", "{friend}说：“我丢了{thing}，已经找了一整天。”"],
    ["从那以后，{hero}和{friend}成了好朋友。", "他们一起回了家，{hero}觉得很温暖。",
     "后来，他们常常在{place}见面。"],
]
ENGLISH_WORDS = {
    "time": "Once_upon_a_time Late_at_night One_morning One_rainy_day Long_ago On_a_cold_evening",
    "hero": "Lily Tom Mia Ben Anna Sam Lucy Max Nora Leo",
    "friend": "owl baker turtle farmer swallow sailor frog teacher",
    "place": "forest garden village library station harbour meadow market",
    "thing": "lamp letter key map kite book seed bell",
    "mood": "curious happy surprised worried excited",
    "sound": "footsteps singing bells laughter knocking",
}
ENGLISH_PLOT = [
    ["{time}, {hero} went for a walk in the {place}.", "{time}, {hero} sat alone in the {place}.",
     "{time}, there was a child named {hero} who lived near the {place}."],
    [" Everything was quiet.", " The sound of {sound} came from far away.", " The clouds drifted apart.", ""],
    [" {hero} found a {thing} and felt very {mood}.", " A {thing} lay on the ground, and {hero} picked it up."],
    [' "Whose is this?" {hero} asked.', " {hero} set out to find its owner.", " {hero} did not know what to do."],
    [" Just then, the {friend} came by.", " After a long walk, {hero} met the {friend}.",
     " {hero} followed the {sound} and found the {friend}."],
    [' "That is my {thing}! Thank you," said the {friend}.',
     ' The {friend} smiled. "I looked for my {thing} all day."'],
    [" From then on, {hero} and the {friend} were good friends.", " They went home together, and {hero} felt warm.",
     " After that, they often met in the {place}."],
]
# fmt: on


def write_stories(path: Path, count: int = 6000) -> Path:
    rng = random.Random(0)
    stories = []
    for words, plot in [(CHINESE_WORDS, CHINESE_PLOT), (ENGLISH_WORDS, ENGLISH_PLOT)] * (count // 2):
        cast = {role: rng.choice(options.split()).replace("_", " ") for role, options in words.items()}
        stories.append("".join(rng.choice(lines) for lines in plot).format(**cast))
    text = f"\n{END_OF_TEXT}\n".join(stories).encode()
    if not path.exists() or path.read_bytes() != text:  # other processes of the run may be reading it
        path.write_bytes(text)
    return path
