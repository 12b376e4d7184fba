import json
import shutil

from tests.helpers import iou, put


def test_planted_errors_lead_the_list_with_their_file_and_line(cli, trained, tmp_path):
    data = shutil.copytree(
        trained[1], tmp_path / "data", ignore=shutil.ignore_patterns("train0[12]*", "train00[4-9]*", "val0*")
    )
    put(data / "data.yaml", "train: images/train\nnames: [circle, square, triangle]")
    planted = {}
    files = [file for file in sorted((data / "labels/train").iterdir()) if len(file.read_text().splitlines()) <= 3]
    for file, kind in zip(files, ("missing", "wrong_class", "misplaced", "spurious"), strict=False):
        rows = sorted(
            [list(map(float, line.split())) for line in file.read_text().splitlines()], key=lambda row: row[3]
        )
        label, x, y, width, height = rows.pop()
        if kind == "wrong_class":
            rows.append([(label + 1) % 3, x, y, width, height])
        elif kind == "misplaced":
            rows.append([label, x := x + width * (0.45 if x < 0.5 else -0.45), y, width, height])
        elif kind == "spurious":
            rows += [[label, x, y, width, height], [label, x := 0.06, y := 0.08, width := 0.12, height := 0.16]]
        put(file, "".join(f"{int(row[0])} {' '.join(map(str, row[1:]))}\n" for row in rows))
        box = [128 * (x - width / 2), 96 * (y - height / 2), 128 * (x + width / 2), 96 * (y + height / 2)]
        planted[kind] = file, None if kind == "missing" else len(rows), box

    words = ["--weights", trained[0], "--json", tmp_path / "r.json", "--out", tmp_path / "out"]
    code, text = cli("check-data", "--data", data, *words)
    suspects, page = (
        json.loads((tmp_path / "r.json").read_text())["suspects"],
        (tmp_path / "out/suspects.html").read_text(),
    )
    assert code == 0 and "suspect labels" in text
    for kind, (file, line, box) in planted.items():
        (own,) = [own for own in suspects[:8] if own["image"] == f"{file.stem}.jpg" and own["kind"] == kind]
        assert iou(own["box"], box) > 0.6 and (own["label_file"], own["line"]) == (str(file), line)
        assert (f"{file}:{line}" if line else str(file)) in page
