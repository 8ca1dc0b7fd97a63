"""Images labelled with boxes and masks: Pascal VOC, COCO JSON and YOLO text."""
