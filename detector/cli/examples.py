"""The examples at the end of each command's --help."""

EXAMPLES = {
    "train": """
        detector train --weights yolov8n.pt --data my-data --epochs 50 --imgsz 320
        detector train --config yolo11n --data my-data --minutes 30 augment.degrees=15
        detector train --resume runs/train1""",
    "evaluate": """
        detector evaluate --weights runs/train1/best.pt --data my-data --out runs/report
        detector evaluate --weights runs/train1/best.pt --data my-data --min-precision 0.95 --json scores.json
        detector evaluate --detections results.json --data my-data --protocol voc12""",
    "export": """
        detector export --weights runs/train1/best.pt --out model.onnx
        detector export --weights runs/train1/best.pt --out model.onnx --nms --conf runs/report/thresholds.json
        detector export --weights runs/train1/best.pt --format openvino --int8 --data my-data --out model""",
    "predict": """
        detector predict --weights runs/train1/best.pt photos
        detector predict --weights runs/train1/best.pt photos --out labelled --save yolo crops
        detector predict --weights runs/train1/best.pt road.mp4 --classes car truck --track --line 0 400 1280 400""",
    "summary": """
        detector summary --config yolo26n --classes 20
        detector summary --plugin my_block.py model.backbone.p4.attention=mine""",
    "check-data": """
        detector check-data --data my-data
        detector check-data --data my-data --weights runs/train1/best.pt --out runs/suspects""",
    "split": """
        detector split --data my-data --ratios 7 1 2 --out my-lists""",
    "ablate": """
        detector ablate full-models --data my-data --out runs/study --seeds 3 --weights yolov8n.pt""",
    "compare": """
        detector compare runs/train1 runs/train2 --out runs/comparison""",
    "explain": """
        detector explain --weights runs/train1/best.pt photo.jpg --out runs/heat --classes car
        detector explain --weights runs/train1/best.pt --weights runs/train2/best.pt photos --out runs/heat""",
}
