# The study's method for a CPU: one pass of an ImageNet network per photo, pooled for each box.
potentials: study
proposals:
  max_boxes: 300 # after refinement, more gain nothing
features:
  backbone: roi
  model: timm/convnext_tiny.fb_in22k # any timm network with feature maps, such as timm/resnet50.a1_in1k
  photo_size: 448 # the side of a square with as many pixels as the network's input
inference:
  solver: beam
