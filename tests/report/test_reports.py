import csv
import itertools
from html.parser import HTMLParser

import cv2
import numpy as np

import detector
from detector.report.colours import class_colour
from detector.report.drawing import draw_boxes
from detector.report.study import write_study
from detector.report.tables import to_latex, to_markdown
from tests.helpers import put, write_layout

NAMES = ["<script>alert(1)</script>", "=1+1", '猫 "x"']


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_the_report_stands_alone_and_names_stay_text(tmp_path):
    data = write_layout(tmp_path / "set", "coco", NAMES, [[(name, 4, 4, 30, 30)] for name in NAMES])
    found = put(tmp_path / "d.json", '[{"image_id": 0, "category_id": 2, "bbox": [4, 4, 26, 26], "score": 0.5}]')
    detector.evaluate(data, detections=found, out=tmp_path / "out")
    page = Page((tmp_path / "out/report.html").read_text("utf-8"))
    assert "script" not in page.tags and set(NAMES) < set(page.text)
    assert len(page.links) == 2 and all(link.startswith("data:image/jpeg") for link in page.links)
    rows = list(csv.DictReader((tmp_path / "out/per_class.csv").read_text("utf-8-sig").splitlines()))
    assert [row["class"] for row in rows] == ["all", NAMES[0], "'=1+1", NAMES[2]] and rows[1]["protocol"] == "coco"


def test_markdown_and_latex_escape():
    assert to_markdown([{"a|b": "<i>_"}]).splitlines()[::2] == [r"| a\|b |", r"| \<i\>\_ |"]
    assert r"\textbackslash{}input\{x\} 5\% \& \_ \\" in to_latex([{"name": r"\input{x} 5% & _"}])


def test_a_studys_tables_by_hand(tmp_path):
    def seeds(*values):
        return {
            seed: {
                "split": "val",
                "notes": ["Seen <before>."],
                "map50": value,
                "map": value / 2,
                "per_class": {"boat": {"map50": value}},
            }
            for seed, value in enumerate(values)
        }

    variants = {"base": {"published": {"map50": 83.6}}, "$new": {"published": {}}, "failed": {"published": {}}}
    study = {"title": "t", "protocol": "coco", "classes": ["boat"], "variants": variants}
    write_study(tmp_path, study, {"set": {"base": seeds(0.1, 0.2, 0.3), "$new": seeds(0.11, 0.22, 0.33), "failed": {}}})
    text = (tmp_path / "results.md").read_text("utf-8")
    assert (
        "22.0 ± 11.0" in text
        and "+2.0 (-0.5 to +4.5)" in text
        and "20.0 ± 10.0 / 83.6" in text
        and "boat mAP50" in text
    )
    assert (tmp_path / "results.png").exists() and r"\$new" in (tmp_path / "results.tex").read_text("utf-8")
    assert text.index("set val: differences") < text.index("ours / published") and text.count(r"Seen \<before\>.") == 1
    write_study(tmp_path, study | {"protocol": "kitti"}, {"set": {"base": seeds(0.1)}})
    assert "moderate R40" in (text := (tmp_path / "results.md").read_text("utf-8")) and "mAP50-95" not in text


def test_twenty_classes_have_colours_that_lie_well_apart():
    rgb = np.array([class_colour(index) for index in range(20)], np.float32) / 255
    lab = cv2.cvtColor(rgb[None], cv2.COLOR_RGB2Lab)[0]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2)) > 25 and lab[:, 0].max() < 82


def test_no_outline_crosses_a_caption():
    image = np.zeros((200, 200, 3), np.uint8)
    boxes, classes = np.array([[60, 20, 180, 180], [50, 100, 150, 150]], float), np.array([0, 1])
    alone = draw_boxes(image, boxes[1:], classes[1:], ["a long name"])
    both = draw_boxes(image, boxes, classes, ["other", "a long name"])
    caption = np.s_[90:100, 50:80]
    assert alone[caption].any() and np.array_equal(both[caption], alone[caption])
