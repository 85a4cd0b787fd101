"""The baseline for GOP: OpenCV's fast selective search on one core, at the size that GOP works at.

It needs OpenCV's contrib build, which cannot be installed beside ours, so it has its own environment.
"""

# /// script
# dependencies = ["opencv-contrib-python-headless"]
# ///

import json
import sys
import time

import cv2

cv2.setNumThreads(1)
pixels, max_boxes, *paths = sys.argv[1:]
for path in paths:
    start, photo = time.process_time(), cv2.imread(path)
    scale = min(1, (3 * int(pixels) / photo.size) ** 0.5)
    photo = cv2.resize(photo, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    search = cv2.ximgproc.segmentation.createSelectiveSearchSegmentation()
    search.setBaseImage(photo)
    search.switchToSelectiveSearchFast()
    boxes = search.process()[: int(max_boxes)] / (photo.shape[1::-1] * 2)
    print(json.dumps([time.process_time() - start, boxes.tolist()]))
