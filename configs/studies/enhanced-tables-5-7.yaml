title: Enhanced YOLOv8n, Tables 5 to 7, small-object classes of VOC
recipe: recipes/enhanced
classes: [boat, bottle, pottedplant]
variants:
  YOLOv8n:
    config: yolov8n
    published:
      {boat.map50: 75.1, bottle.map50: 73.7, pottedplant.map50: 58.3,
       boat.map: 49.5, bottle.map: 50.7, pottedplant.map: 32.8,
       boat.precision: 75.0, bottle.precision: 80.6, pottedplant.precision: 73.2}
  Enhanced YOLOv8n:
    config: enhanced-yolov8n
    published:
      {boat.map50: 77.3, bottle.map50: 74.4, pottedplant.map50: 59.1,
       boat.map: 52.7, bottle.map: 51.5, pottedplant.map: 33.7,
       boat.precision: 76.7, bottle.precision: 84.0, pottedplant.precision: 74.5}
