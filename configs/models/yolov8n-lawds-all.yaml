extends: [yolov8n-lawds-backbone, yolov8n-lawds-neck]
